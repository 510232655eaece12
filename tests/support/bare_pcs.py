"""PCs that have only what `python run.py worker` installs, and a folder for a package index."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

from nbdist.machine import own_package
from nbdist.machine.packages import packages_in, with_dependencies
from tests.support import build_windows
from tests.support.packages import Environment, only_index
from tests.support.windows import windows_environment, windows_path, windows_python_apart

WHEELS = build_windows.CACHE.with_name("nbdist-tests") / "wheels"
_WINDOWS_WHEELS = ("--platform=win_amd64", f"--python-version={build_windows.PYTHON_VERSION}")


def linux_pc(folder, wanted):
    """The options of a `Worker`, whose index has `wanted` at the versions that the tests have."""
    environment, ours = Environment(folder / "venv"), _tests_packages()
    has = _link_bare_packages(folder / "packages", ours)
    (environment.site / "borrowed.pth").write_text(str(folder / "packages"))
    wheels = _fetch_wheels(f"linux-{sys.implementation.cache_tag}", wanted, has)
    env = only_index(folder / "index") | {"PIP_FIND_LINKS": str(wheels)}
    return {"python": environment.python, "env": env | {"HF_HUB_CACHE": str(folder / "hf")}}


def windows_pc(folder, wanted):
    """Like `linux_pc`, under Wine. Its torch is on the launcher's PYTHONPATH."""
    launcher, base = windows_python_apart(folder / "wine"), build_windows.CACHE / "python"
    theirs = {it.name: it for it in packages_in(base / "Lib/site-packages")}
    theirs["pip"] = _tests_packages()["pip"]
    has = _link_bare_packages(folder / "packages", theirs, "colorama", *build_windows.TORCH_NEEDS)
    env = windows_environment(folder / "venv", borrows=False)
    (folder / "venv/Lib/site-packages/borrowed.pth").write_text(windows_path(folder / "packages"))
    wheels = _fetch_wheels("windows", wanted, has, *_WINDOWS_WHEELS)
    env |= {"PIP_CONFIG_FILE": "nul", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": windows_path(wheels)}
    return {"python": launcher, "env": env | {"HF_HUB_CACHE": windows_path(folder / "hf")}}


def _tests_packages():
    return {it.name: it for it in packages_in(Path(sysconfig.get_path("purelib")))}


def _link_bare_packages(folder, packages, *more):
    """Outside the PC's environment, where no installer changes them. Gives their versions."""
    needs = map(Requirement, [*own_package.requirements(), "pip", *more])
    bare = {packages[name] for name, _ in with_dependencies(needs, packages) if name in packages}
    folder.mkdir(parents=True)
    places = {it.folder / path.partition("/")[0] for it in bare for path in it.files()}
    for place in places:
        if place.name not in ("..", "__pycache__", "bin", "Scripts"):
            (folder / place.name).symlink_to(place)
    return {it.name: it.version for it in bare}


def _fetch_wheels(system, wanted, has, *options):
    ours, folder = _tests_packages(), WHEELS / system
    needs = with_dependencies(map(Requirement, wanted), ours, lambda name: name != "torch")
    versions = {name: ours[name].version for name, _ in needs if name != "torch"}
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        fetched = {tuple(it.name.lower().split("-")[:2]) for it in folder.iterdir()}
        lacking = [
            f"{name}=={version}"
            for name, version in versions.items()
            if has.get(name) != version and (name.replace("-", "_"), version) not in fetched
        ]
        if lacking:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
            subprocess.run([*download, "--only-binary=:all:", *options, *lacking], check=True)
    return folder
