"""Installs beside an update the packages that it needs and this Python lacks.

It runs as a process of its own. pip's `--target` would ignore what is installed, and so fetch
every dependency again, torch included. So the requirements are followed here, one at a time.
"""

import subprocess
import sys
from collections import defaultdict

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from nbdist.errors import NbdistError
from nbdist.machine.installer import installer_command
from nbdist.machine.packages import allows, installed_packages, that_apply


def main() -> None:
    folder, *requirements = sys.argv[1:]
    sys.path.insert(0, folder)
    try:
        _satisfy(requirements, folder)
    except NbdistError as error:
        sys.exit(str(error))


def _satisfy(requirements: list[str], folder: str) -> None:
    wanted: defaultdict[str, SpecifierSet] = defaultdict(SpecifierSet)
    waiting, seen = that_apply(map(Requirement, requirements)), set()
    while waiting:
        if (requirement := waiting.pop(0)) in seen:
            continue
        seen.add(requirement)
        name = canonicalize_name(requirement.name)
        wanted[name] &= requirement.specifier
        if is_missing := not _is_installed(name, wanted[name]):
            _install(name, wanted[name], folder)
        if is_missing or requirement.extras:
            waiting += installed_packages()[name].needs(requirement.extras)


def _is_installed(name: str, versions: SpecifierSet) -> bool:
    package = installed_packages().get(name)
    return package is not None and allows(versions, package.version)


def _install(name: str, versions: SpecifierSet, folder: str) -> None:
    if name == "torch":
        raise NbdistError(
            f"It needs torch{versions}, and a machine's own torch is never replaced: "
            "`git pull` and `python run.py worker` there install one that suits its card."
        )
    arguments = "--quiet", "--no-deps", "--upgrade", "--target", folder, f"{name}{versions}"
    if subprocess.call(installer_command(*arguments)):
        raise NbdistError(f"It needs {name}{versions}, which could not be installed.")
