"""The packages that this Python has. `importlib.metadata` takes too long to list them."""

import csv
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version


class Package(NamedTuple):
    name: str  # As `canonicalize_name` gives it.
    version: str
    info: Path  # Its .dist-info or .egg-info folder.

    @property
    def folder(self) -> Path:
        return self.info.parent

    def read(self, name: str) -> str:
        """Empty if it has no such file."""
        return PathDistribution(self.info).read_text(name) or ""

    def files(self) -> list[str]:
        """From its folder."""
        return [row[0] for row in csv.reader(self.read("RECORD").splitlines()) if row]

    def all_needs(self) -> list[Requirement]:
        """On any system, and for any extra."""
        needs = []
        for line in PathDistribution(self.info).requires or ():
            with suppress(InvalidRequirement):  # Old packages have some that no longer parse.
                needs.append(Requirement(line))
        return needs

    def needs(self, extras: Iterable[str] = ()) -> list[Requirement]:
        return that_apply(self.all_needs(), extras)


def installed_packages() -> dict[str, Package]:
    """By name. Of two copies, the one that an import finds."""
    folders = [Path(it) for it in reversed(sys.path) if it]
    return {it.name: it for folder in folders for it in packages_in(folder)}


def packages_in(folder: Path) -> list[Package]:
    try:
        entries = os.listdir(folder)
    except OSError:
        return []
    packages = []
    for entry in entries:
        stem, _, kind = entry.rpartition(".")
        if kind == "dist-info" and entry[0] != "~":  # pip leaves those when a file is locked.
            name, _, version = stem.rpartition("-")
            packages.append(Package(canonicalize_name(name), version, folder / entry))
        elif kind == "egg-info":
            name, version, *_ = *stem.split("-"), ""
            packages.append(Package(canonicalize_name(name), version, folder / entry))
    return [it for it in packages if it.name and it.version]


def allows(versions: SpecifierSet | str, version: str) -> bool:
    try:
        return SpecifierSet(str(versions)).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def that_apply(needs: Iterable[Requirement], extras: Iterable[str] = ()) -> list[Requirement]:
    return [
        it
        for it in needs
        if not it.marker or any(it.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def with_dependencies(
    needs: Iterable[Requirement],
    packages: Mapping[str, Package],
    follows: Callable[[str], bool] = lambda name: True,
) -> Iterator[tuple[str, Requirement]]:
    """These, and all that the installed ones among them need, each with its package's name."""
    waiting, seen = list(needs), set()
    for need in waiting:
        yield (name := canonicalize_name(need.name)), need
        if name in packages and follows(name) and (key := (name, *need.extras)) not in seen:
            seen.add(key)
            waiting += packages[name].needs(need.extras)


@functools.cache
def modules_of(package: Package) -> frozenset[str]:
    """Its outermost modules, such as `PIL` or `google.protobuf`."""
    usual = package.name.replace("-", "_")
    if os.path.exists(package.folder / usual / "__init__.py"):
        return frozenset({usual})  # Which spares reading the long lists of torch and its like.
    modules = set()
    for *folders, file in (path.split("/") for path in package.files()):
        if file == "__init__.py":
            modules.add(".".join(folders))
        elif not folders and file.endswith((".py", ".so", ".pyd")):
            modules.add(file.partition(".")[0])
    return frozenset(it for it in modules if it.rpartition(".")[0] not in modules)
