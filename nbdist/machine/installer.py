"""Calling pip, or uv where there is no pip. Each reads the machine's own index settings."""

import shutil
import sys
from importlib.util import find_spec

from nbdist.errors import NbdistError


def has_pip() -> bool:
    return find_spec("pip") is not None


def installer_command(*arguments: str) -> list[str]:
    """The command that installs into this Python. `arguments` must suit both installers."""
    if has_pip():
        quiet = "--no-input", "--disable-pip-version-check"
        return [sys.executable, "-P", "-m", "pip", "install", *quiet, *arguments]
    if uv := shutil.which("uv"):
        # With uv's hard links, a DLL that one environment has loaded is locked in all of them.
        return [uv, "pip", "install", "--python", sys.executable, "--link-mode=copy", *arguments]
    raise NbdistError(
        f"{sys.executable} has neither pip nor uv: run it once with `-m ensurepip` on that machine."
    )
