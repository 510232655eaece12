"""The files that a typed path stands for."""

import glob
import os
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from nbdist.disk.copying import PARTIAL_SUFFIX, Pulse, describe_file, explained
from nbdist.disk.paths import OUTBOX_FOLDER, inside, portable, relative
from nbdist.errors import NbdistError
from nbdist.protocol.chunks import Listing

MAX_FILES = 50_000

_MAX_PATH_BYTES = 8 * 2**20  # In all: a listing is one message.
_IGNORED_NAMED = 4
_CLUTTER = {".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store", OUTBOX_FOLDER}

_Rules = list[tuple[str, GitIgnoreSpec]]  # Each with the prefix of its folder, outermost first.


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

    def _add_folder(self, prefix: str, rules: _Rules, above: set[Path]) -> None:
        rules = [*rules, *self._rules_in(prefix)]
        with explained("read", prefix or "."), os.scandir(self._folder / prefix) as found:
            children = sorted(found, key=lambda child: child.name)
        for child in children:
            self._pulse()
            path = prefix + child.name + ("/" if child.is_dir() else "")
            if _is_clutter(child):
                continue
            if _is_ignored(path, rules):
                self.ignored = [*self.ignored, path][:_IGNORED_NAMED]
            elif child.is_dir():
                portable(path[:-1])
                if (place := inside(self._folder, path)) not in above:  # A link may lead back up.
                    self._add_folder(path, rules, above | {place})
            elif child.is_file():
                if child.is_symlink():
                    inside(self._folder, path)
                self._add_file(path)

    def _rules_above(self, path: str) -> _Rules:
        rules: _Rules = []
        prefix = ""
        for name in [] if path == "." else path.split("/"):
            rules += self._rules_in(prefix)
            prefix = posixpath.join(prefix, name, "")
            if _is_ignored(prefix, rules):  # Asked for all the same, so those rules are overruled.
                rules = []
        return rules

    def _rules_in(self, prefix: str) -> _Rules:
        file = self._folder / prefix / ".gitignore"
        if not file.is_file():
            return []
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:  # UTF-16 is full of NULs.
            raise NbdistError(f"{prefix}.gitignore is not UTF-8 text: save it as UTF-8.")
        lines = unicodedata.normalize("NFC", text).split("\n")
        return [(prefix, GitIgnoreSpec.from_lines(_valid(lines)))]


def _valid(lines: list[str]) -> Iterator[str]:
    """Git passes over a malformed pattern, where pathspec raises."""
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            continue
        yield line


def _is_clutter(child: os.DirEntry[str]) -> bool:
    if child.name in _CLUTTER or child.name.endswith(PARTIAL_SUFFIX):
        return True
    return child.is_dir() and os.path.exists(os.path.join(child.path, "pyvenv.cfg"))


def _is_ignored(path: str, rules: _Rules) -> bool:
    for prefix, spec in reversed(rules):
        verdict = spec.check_file(unicodedata.normalize("NFC", path[len(prefix) :])).include
        if verdict is not None:
            return verdict
    return False
