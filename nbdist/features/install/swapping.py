"""Putting fetched packages in the place of the old ones: all of them, or none.

Files are only renamed, which Windows allows even for a DLL that is loaded. The list of renames is
written down first, so that they can be undone even after a crash.
"""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.util import cache_from_source
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.machine import whole_files
from nbdist.machine.package_moves import move, remove_empty_folders, undo
from nbdist.machine.packages import Package

_ASIDE = ".nbdist-old"
_JOURNAL_VERSION = 1

Move = tuple[str, str]


def swap(
    old: Sequence[Package],
    new: Sequence[Package],
    site: Path,
    journal: Path,
    spared: Sequence[Package] = (),
) -> None:
    """The files of `spared` stay, even those that an old or a new package has too."""
    aside, arriving = _moves(old, new, site, {_key(file) for it in spared for file in it.files()})
    text = json.dumps({"version": _JOURNAL_VERSION, "moves": aside + arriving}).encode()
    whole_files.write_lasting(journal, journal.with_name(secrets.token_hex(4)), text)
    try:
        for source, target in aside:
            if os.path.lexists(source):  # On a Mac, `Tools.py` and `tools.py` are one file.
                move(source, target)
        # Now, or a folder would keep its old letter case there and on Windows.
        remove_empty_folders(source for source, _ in aside)
        for source, target in arriving:
            move(source, target)
    except OSError as error:
        undo(journal)
        raise NbdistError(
            f"Cannot move {error.filename} ({error.strerror}), so nothing was changed. If a rank "
            "has that file open, %dist_restart frees it; otherwise close the program that does."
        ) from None
    journal.unlink()
    remove_empty_folders(source for source, _ in arriving)
    for folder in {site, *(it.folder for it in old)}:
        # A DLL that is still loaded stays, until a later installation finds it free.
        shutil.rmtree(folder / _ASIDE, ignore_errors=True)


def _moves(
    old: Sequence[Package], new: Sequence[Package], site: Path, spared: Collection[str]
) -> tuple[list[Move], list[Move]]:
    leaving = {_key(path): (path, it.folder) for it in old for path in _files_to_remove(it, spared)}
    arriving = {}
    for package in new:
        for file in package.files():
            source, target = os.path.normpath(package.folder / file), os.path.normpath(site / file)
            if os.path.lexists(source) and _key(file) not in spared:
                arriving[_key(target)] = source, target
                leaving.setdefault(_key(target), (target, site))  # Another package's, if anyone's.
    token = secrets.token_hex(4)
    aside = [
        (path, os.path.join(folder, _ASIDE, f"{token}-{number}"))
        for number, (path, folder) in enumerate(leaving.values())
        if os.path.lexists(path)
    ]
    return aside, list(arriving.values())


def _files_to_remove(package: Package, spared: Collection[str]) -> Iterator[str]:
    if not (files := package.files()):
        raise NbdistError(
            f"{package.name} {package.version} in {package.folder} has no list of its files, so it "
            "cannot be replaced: change it there with the tool that installed it."
        )
    # After `pip install --target`, a script's recorded path leads nowhere near the script.
    bounds = tuple(os.path.join(_key(it), "") for it in (package.folder, sys.prefix))
    for path in (
        os.path.normpath(package.folder / file) for file in files if _key(file) not in spared
    ):
        if _key(path).startswith(bounds) and not os.path.isdir(path):
            yield path
            if path.endswith(".py"):
                yield cache_from_source(path)
    yield from (str(it) for it in package.info.rglob("*") if not it.is_dir())


def _key(path: str | Path) -> str:
    return os.path.normcase(path)
