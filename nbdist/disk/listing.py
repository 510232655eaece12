"""The files that a typed path stands for."""

import glob
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from nbdist.disk.copying import Pulse, describe_file, explained
from nbdist.disk.paths import inside, portable, relative
from nbdist.disk.walking import MAX_FILES, Walker, is_environment
from nbdist.errors import NbdistError
from nbdist.protocol.chunks import Listing

_MAX_PATH_BYTES = 8 * 2**20  # In all: a listing is one message.
_IGNORED_NAMED = 4


def list_files(
    folder: Path, typed: Iterable[str | os.PathLike[str]], pulse: Pulse, lazy: bool = False
) -> Listing:
    """Every path is checked before any is read. What is named outright is never ignored."""
    selection = _Selection(folder, pulse)
    for each in typed:
        with explained("read", each):
            for path in _matches(folder, relative(each, folder)):
                selection.add(path)
    entries = [describe_file(folder, path, pulse, lazy) for path in selection.files.values()]
    return Listing(entries, selection.ignored[:_IGNORED_NAMED])


def _matches(folder: Path, path: str) -> list[str]:
    for spelling in (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))):
        if os.path.exists(folder / spelling):
            return [spelling]
    if found := glob.glob(path, root_dir=folder, recursive=True):
        return sorted(Path(each).as_posix() for each in found)
    raise NbdistError(f"There is no {path} in {folder}: give a path from that folder.")


class _Selection:
    def __init__(self, folder: Path, pulse: Pulse) -> None:
        self.files: dict[str, str] = {}  # By the name as Windows and macOS compare it.
        self.ignored: list[str] = []
        self._folder, self._pulse = folder, pulse
        self._path_bytes = 0

    def add(self, path: str) -> None:
        place = inside(self._folder, path)
        if place.is_dir():
            self._add_folder("" if path == "." else f"{path}/")
        elif place.is_file():
            self._add_file(path)
        else:
            raise NbdistError(f"{path} is neither a file nor a folder: leave it out.")

    def _add_file(self, path: str) -> None:
        twin = self.files.setdefault(portable(path).lower(), path)
        if twin != path:
            raise NbdistError(f"{twin} and {path} are one name on Windows and macOS: rename one.")
        self._path_bytes += len(path.encode())
        if len(self.files) > MAX_FILES or self._path_bytes > _MAX_PATH_BYTES:
            raise NbdistError(
                f"That is too many files (the limit is {MAX_FILES:,}, reached at {path}): "
                "send them as one archive, or list some in .gitignore."
            )

    def _add_folder(self, start: str) -> None:
        def enters(path: str) -> bool:
            if is_environment(self._folder / path):
                return False
            portable(path[:-1])
            ends = [end for end in range(len(start), len(path)) if path[:end][-1:] in "/"]
            above = [inside(self._folder, path[:end]) for end in ends]
            return inside(self._folder, path) not in above  # A link may lead back up.

        for prefix, files, ignored in Walker(self._folder, enters, _refuse).walk(start):
            self.ignored += [prefix + name for name in ignored]
            for name, child in files.items():
                self._pulse()
                if child.is_file():
                    if child.is_symlink():
                        inside(self._folder, prefix + name)
                    self._add_file(prefix + name)


def _refuse(prefix: str, error: OSError) -> None:
    with explained("read", prefix or "."):
        raise error
