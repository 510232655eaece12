"""Real Windows builds of Python and torch, run under Wine."""

from pathlib import Path

from nbdist.machine.torch_versions import PINNED
from tests.support import build_windows
from tests.support.requirements import require


def windows_python(torch_version: str = PINNED) -> Path:
    """A launcher to use like `python`, with nbdist's dependencies and this checkout importable.

    Built on first use. Skips the test on a machine that cannot run it.

    Use it on loopback, not in a network namespace: all launchers share one Wine server,
    which opens every socket on their behalf, in the namespace of whoever started it.
    """
    obstacle = build_windows.obstacle()
    require(obstacle is None, f"Windows Python under Wine needs {obstacle}")
    return build_windows.build(torch_version)


def windows_path(path: Path) -> str:
    """How a program under Wine spells a path of this machine."""
    return "Z:" + str(path.resolve()).replace("/", "\\")
