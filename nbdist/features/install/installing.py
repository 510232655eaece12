"""One installation on one machine: choose the versions, fetch them apart, and swap them in."""

import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nbdist.errors import NbdistError
from nbdist.features.install import swapping
from nbdist.features.install.choosing import VersionChoice, is_machines_own
from nbdist.features.install.fetching import Installer, InstallerFailed, Planned
from nbdist.features.install.messages import Installed, InstallPackages
from nbdist.machine import own_package
from nbdist.machine.package_moves import JOURNAL, LOCK_SECONDS, SCRATCH, try_lock, undo
from nbdist.machine.packages import (
    Package,
    allows,
    installed_packages,
    packages_in,
    that_apply,
    with_dependencies,
)

_SITE = Path(sysconfig.get_path("purelib"))
_OWN_ENVIRONMENT = "Use a virtual environment there, as `python run.py worker` does."


def install_packages(
    request: InstallPackages, check: Callable[[], object], show: Callable[[str], object]
) -> Installed:
    """`check` raises to stop it, and `show` is told each step."""
    installed = installed_packages()
    choice = _choice(request, installed)
    if not (JOURNAL.exists() or request.wanted.urls) and _is_met(choice, installed):
        return Installed({}, choice.notes)
    with _alone(check, show):
        installed = installed_packages()  # Another notebook may have changed them meanwhile.
        choice, installer = _choice(request, installed), Installer(SCRATCH, check, show)
        plan = _plan(request, choice, installer, installed)
        if plan:
            old = [copy for it in plan for copy in _copies_to_replace(it.name, installed)]
            new = _fetch(installer, plan, [*request.wanted.options, *choice.options()])
            check()
            show("Putting the files in place")
            # The builds of a library for two CUDAs have two names, and the same files.
            spared = [installed[it] for it in choice.torchs_build()]
            # An agent that is told to end waits for an executor's thread, and not for this one.
            with ThreadPoolExecutor(1, "nbdist-swap") as pool:
                pool.submit(swapping.swap, old, new, _SITE, JOURNAL, spared).result()
        now = installed_packages()
    before = {name: it.version for name, it in installed.items()}
    changes = {it.name: (before.get(it.name, ""), now[it.name].version) for it in plan}
    used = with_dependencies(choice.requirements, now)
    unlike = choice.unlike_the_notebook({it: now[it].version for it, _ in used if it in now})
    return Installed(changes, [*choice.notes, *unlike, *_broken_by(changes, now)])


def _choice(request: InstallPackages, installed: Mapping[str, Package]) -> VersionChoice:
    def parsed(lines: list[str]) -> list[Requirement]:
        return that_apply(map(Requirement, lines))

    typed = parsed(request.wanted.requirements)
    # The installer minds the needs of what it is asked for, and may take another version of that.
    asked = {*(canonicalize_name(it.name) for it in typed), *request.notebook.followed}
    kept = with_dependencies(
        parsed([*own_package.requirements(), "torch"]),
        installed,
        lambda name: is_machines_own(name) or name not in asked,
    )
    return VersionChoice(
        typed,
        parsed(request.wanted.constraints),
        [need for _, need in kept],
        {name: it.version for name, it in installed.items()},
        request.notebook,
    )


def _is_met(choice: VersionChoice, installed: Mapping[str, Package]) -> bool:
    """The installer would take a second or more to say so."""
    constraints = choice.constraints()
    return not any(it.url for it in choice.requirements) and all(
        name in installed
        and allows(need.specifier & constraints.get(name, ""), installed[name].version)
        for name, need in with_dependencies(choice.requirements, installed)
    )


@contextmanager
def _alone(check: Callable[[], object], show: Callable[[str], object]) -> Iterator[None]:
    """With an empty scratch folder, while no other agent installs into this Python."""
    is_managed = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    if is_managed and sys.prefix == sys.base_prefix:
        raise NbdistError(f"{sys.executable} takes no packages from pip. {_OWN_ENVIRONMENT}")
    with ExitStack() as lock:
        try:
            while not lock.enter_context(try_lock()):
                lock.close()
                show("Waiting for another installation on this machine")
                time.sleep(LOCK_SECONDS)
                check()
        except OSError as error:
            raise NbdistError(
                f"Cannot write to {sys.prefix} ({error.strerror}). {_OWN_ENVIRONMENT}"
            ) from None
        try:
            undo(JOURNAL)
            shutil.rmtree(SCRATCH, ignore_errors=True)
            SCRATCH.mkdir(exist_ok=True)
            yield
        finally:
            if not JOURNAL.exists():
                shutil.rmtree(SCRATCH, ignore_errors=True)


def _plan(
    request: InstallPackages,
    choice: VersionChoice,
    installer: Installer,
    installed: Mapping[str, Package],
) -> list[Planned]:
    if not request.wanted.urls and _is_met(choice, installed):
        return []
    wanted = [*map(str, choice.requirements), *request.wanted.urls]
    unseen = [it.name for folder in _update_folder() for it in packages_in(folder)]
    while True:
        try:
            options = [*request.wanted.options, *choice.options()]
            plan = installer.plan(wanted, choice.constraints(), options, unseen)
            break
        except InstallerFailed as failure:
            if not choice.relax(str(failure)):
                raise _unchanged(failure, choice.advice(str(failure))) from None
    versions = {name: it.version for name, it in installed.items()}
    plan = [it for it in plan if it.url or it.version != versions.get(it.name)]
    for it in plan:
        if it.name in ("torch", "nbdist", *choice.torchs_build()):  # A URL gets round a constraint.
            raise NbdistError(
                f"That needs another {it.name}, and a machine's own is never replaced."
            )
    return plan


def _fetch(installer: Installer, plan: list[Planned], options: list[str]) -> list[Package]:
    try:
        return installer.fetch(plan, options)
    except InstallerFailed as failure:
        raise _unchanged(failure, "") from None


def _unchanged(failure: InstallerFailed, advice: str) -> NbdistError:
    return NbdistError(
        f"Nothing was changed, as the installer failed:\n{failure}\n{advice}".strip()
    )


def _update_folder() -> list[Path]:
    """That of nbdist itself, if its packages come first. A base environment's come later."""
    return [own_package.ROOT] if _hides_site(own_package.ROOT) else []


def _hides_site(folder: Path) -> bool:
    path = [os.path.realpath(it) for it in (*sys.path, str(_SITE))]
    return os.path.realpath(folder) in path[: path.index(os.path.realpath(_SITE))]


def _copies_to_replace(name: str, installed: Mapping[str, Package]) -> list[Package]:
    """A copy that came with an update lies in that update's folder, and would hide the new one."""
    found = installed.get(name)
    if found and _hides_site(found.folder) and not found.folder.samefile(own_package.ROOT):
        raise NbdistError(
            f"Python imports {name} {found.version} from {found.folder}, which would hide "
            "a new one: remove it there. Nothing was changed."
        )
    return [
        it for folder in (*_update_folder(), _SITE) for it in packages_in(folder) if it.name == name
    ]


def _broken_by(changes: Mapping[str, tuple[str, str]], now: Mapping[str, Package]) -> list[str]:
    """Installers mind only the packages that they were asked for."""
    replaced = {name: new for name, (old, new) in changes.items() if old}
    return [
        f"{package.name} {package.version} needs {name}{need.specifier}, and may not work with "
        f"{replaced[name]}: name both on one line, to get versions that agree."
        for package in (now.values() if replaced else ())
        for need in package.needs()
        if (name := canonicalize_name(need.name)) in replaced
        if not allows(need.specifier, replaced[name])
    ]
