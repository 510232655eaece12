"""Other releases of nbdist: earlier ones from git, and make-believe later ones."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

from nbdist.machine.own_package import ROOT
from tests.support.requirements import require


def earlier_release(folder: Path, commit: str) -> dict[str, str]:
    """The environment in which Python imports that commit's nbdist."""
    require(shutil.which("git") is not None, "needs git")
    command = ["git", "archive", "--format=zip", commit, "nbdist"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    require(archive.returncode == 0, f"needs a clone that has commit {commit}")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return {"PYTHONPATH": str(folder)}


class LaterRelease:
    """A clone of this checkout, to change as `git pull` would. It sets `nbdist.EDITION`."""

    def __init__(self, folder: Path, edition: str) -> None:
        self.folder, self.env = folder, {"PYTHONPATH": str(folder)}
        shutil.copytree(ROOT / "nbdist", folder / "nbdist")
        shutil.copy(ROOT / "pyproject.toml", folder)
        self.change("nbdist/__init__.py", "__all__ =", f"EDITION = {edition!r}\n__all__ =")

    def change(self, name: str, old: str, new: str) -> None:
        file = self.folder / name
        text = file.read_text(encoding="utf-8")
        assert old in text
        file.write_text(text.replace(old, new, 1), encoding="utf-8")

    def require(self, requirement: str) -> None:
        self.change("pyproject.toml", "dependencies = [", f"dependencies = [{requirement!r},")
