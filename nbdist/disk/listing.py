"""The files that a typed path stands for."""

import glob
import os
import posixpath
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from nbdist.disk.copying import Pulse, describe_file, explained
from nbdist.disk.leaving_out import Rules, is_clutter, is_environment, is_ignored, rules_in
from nbdist.disk.paths import inside, portable, relative
from nbdist.errors import NbdistError
from nbdist.protocol.chunks import Listing

MAX_FILES = 50_000

_MAX_PATH_BYTES = 8 * 2**20  # In all: a listing is one message.
_IGNORED_NAMED = 4


def list_files(folder: Path, typed: Iterable[str | os.PathLike[str]], pulse: Pulse) -> Listing:
    """Every path is checked before any is read. What is named outright is never ignored."""
    walk = _Walk(folder, pulse)
    for each in typed:
        with explained("read", each):
            for path in _matches(folder, relative(each, folder)):
                walk.add(path)
    entries = [describe_file(folder, path, pulse) for path in walk.files.values()]
    return Listing(entries, walk.ignored)


def _matches(folder: Path, path: str) -> list[str]:
    for spelling in (path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))):
        if os.path.exists(folder / spelling):
            return [spelling]
    if found := glob.glob(path, root_dir=folder, recursive=True):
        return sorted(Path(each).as_posix() for each in found)
    raise NbdistError(f"There is no {path} in {folder}: give a path from that folder.")


class _Walk:
    def __init__(self, folder: Path, pulse: Pulse) -> None:
        self.files: dict[str, str] = {}  # By the name as Windows and macOS compare it.
        self.ignored: list[str] = []
        self._folder, self._pulse = folder, pulse
        self._path_bytes = 0

    def add(self, path: str) -> None:
        place = inside(self._folder, path)
        if place.is_dir():
            self._add_folder("" if path == "." else f"{path}/", self._rules_above(path), {place})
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

    def _add_folder(self, prefix: str, rules: Rules, above: set[Path]) -> None:
        rules = [*rules, *rules_in(self._folder, prefix)]
        with explained("read", prefix or "."), os.scandir(self._folder / prefix) as found:
            children = sorted(found, key=lambda child: child.name)
        for child in children:
            self._pulse()
            path = prefix + child.name + ("/" if child.is_dir() else "")
            if is_clutter(child.name) or (child.is_dir() and is_environment(child.path)):
                continue
            if is_ignored(path, rules):
                self.ignored = [*self.ignored, path][:_IGNORED_NAMED]
            elif child.is_dir():
                portable(path[:-1])
                if (place := inside(self._folder, path)) not in above:  # A link may lead back up.
                    self._add_folder(path, rules, above | {place})
            elif child.is_file():
                if child.is_symlink():
                    inside(self._folder, path)
                self._add_file(path)

    def _rules_above(self, path: str) -> Rules:
        rules: Rules = []
        prefix = ""
        for name in [] if path == "." else path.split("/"):
            rules += rules_in(self._folder, prefix)
            prefix = posixpath.join(prefix, name, "")
            if is_ignored(prefix, rules):  # Asked for all the same, so those rules are overruled.
                rules = []
        return rules
