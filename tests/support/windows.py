"""Real Windows builds of Python and torch, run under Wine."""

import shlex
import shutil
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


def windows_python_apart(folder: Path) -> Path:
    """Like `windows_python`, with a Wine server of its own: for one host in a namespace."""
    shared, cache = windows_python(), build_windows.CACHE
    # Wine has one server for each prefix. The new one borrows the large parts of the usual one.
    (folder / "wine").mkdir(parents=True)
    for part in ("python", "wine/drive_c", "wine/dosdevices"):
        (folder / part).symlink_to(cache / part)
    for settings in (*cache.glob("wine/*.reg"), cache / "wine/.update-timestamp"):
        shutil.copy(settings, folder / "wine")
    launcher = folder / "launcher"
    text = shared.read_text().replace(
        f" {shlex.quote(str(cache))} ", f" {shlex.quote(str(folder))} "
    )
    assert text != shared.read_text(), "It would use the server outside the namespace."
    launcher.write_text(text)
    launcher.chmod(0o755)
    return launcher


def windows_environment(folder: Path, borrows: bool) -> dict[str, str]:
    """Makes a virtual environment, and gives the variable with which a launcher runs its Python.

    If it `borrows`, it also has the packages of the shared Windows Python.
    """
    base = build_windows.CACHE / "python"
    for part in ("Scripts", "Lib/site-packages"):
        (folder / part).mkdir(parents=True)
    shutil.copy(base / "Lib/venv/scripts/nt/python.exe", folder / "Scripts")
    (folder / "pyvenv.cfg").write_text(
        f"home = {windows_path(base)}\ninclude-system-site-packages = {borrows}\n"
    )
    return {"WINE_PYTHON": str(folder / "Scripts/python.exe")}


def windows_path(path: Path) -> str:
    """How a program under Wine spells a path of this machine."""
    return "Z:" + str(path.resolve()).replace("/", "\\")
