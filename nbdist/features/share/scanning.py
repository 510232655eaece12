"""Looking at every file of a shared folder, quickly enough to do so at each cell and barrier."""

import os
import stat
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from nbdist.disk.copying import Pulse
from nbdist.disk.paths import portable
from nbdist.disk.walking import MAX_FILES, FolderContents, Walker
from nbdist.errors import NbdistError
from nbdist.features.share.databases import COMPANIONS, companions_of, journal_stamps
from nbdist.features.share.inotify import Watcher
from nbdist.features.share.ledger import Stamp

_WINDOWS = sys.platform == "win32"
_ONLY_FILES = "Only files, folders and links to the share's own files are copied."


def stamp_of(facts: os.stat_result) -> Stamp:
    """Its size and its time come first. On Windows, ctime is only the time of creation."""
    return facts.st_size, facts.st_mtime_ns, 0 if _WINDOWS else facts.st_ctime_ns


def stamp_at(folder: Path, path: str) -> Stamp | None:
    """None if there is no such file or, for a path that ends in a slash, no such folder."""
    try:
        facts = os.stat(folder / path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if path.endswith("/"):
        return () if stat.S_ISDIR(facts.st_mode) else None
    return stamp_of(facts) + journal_stamps(folder / path) if stat.S_ISREG(facts.st_mode) else None


def has_journal(stamp: Stamp | None) -> bool:
    """Whether it is of a database that is whole only with its journal."""
    return len(stamp or ()) > 4


class Scanner:
    def __init__(
        self, folder: Path, without: Collection[str], leave_out: Callable[[str, str], None]
    ) -> None:
        self._folder, self._leave_out = folder, leave_out
        self._without = {f"{path}/" for path in without}
        self._walker, self._watcher = Walker(folder, self._enters, self._on_error), Watcher(folder)
        self._last: dict[str, Stamp] | None = None

    def stamps(self, pulse: Pulse) -> dict[str, Stamp]:
        last, self._last = self._last, None  # In case this scan is cut short.
        if self._watcher.confirms(last or {}) and last is not None:
            self._last = last
            return last
        found: dict[str, Stamp] = {}
        self._watcher.watch("")
        for contents in self._walker.walk():
            pulse()
            self._add(contents, found, last or {})
            if len(found) > MAX_FILES:
                raise NbdistError(
                    f"{self._folder} has too many files to share (the limit is {MAX_FILES:,}, "
                    f"reached in {contents.prefix or '.'}): list some in its .gitignore, or share "
                    "a smaller folder."
                )
        self._last = found
        return found

    def _add(self, folder: FolderContents, found: dict[str, Stamp], last: dict[str, Stamp]) -> None:
        prefix, files, ignored = folder
        if prefix:
            found[prefix] = ()
        names = {*files, *ignored}
        databases = {it.rpartition("-")[0] for it in names if it.endswith(COMPANIONS)} & names
        companions = {
            name + it for name in databases for it in companions_of(self._folder / prefix / name)
        }
        for name in ignored:
            if name not in companions and prefix + name not in self._without:
                why = "A .gitignore lists it: share a folder by name to overrule that."
                self._leave_out(prefix + name, why)
        for name, child in files.items():
            known = last.get(path := prefix + name)
            if name in companions or not (known or self._is_portable(path)):
                continue
            try:
                if name in databases or not child.is_file(follow_symlinks=False):
                    stamp = self._stamp_of_unusual(path, child)
                else:
                    stamp = stamp_of(os.stat(child.path))  # A listing lags behind an open file.
            except OSError:
                continue
            if known and stamp == known:
                found[path] = known  # The same object is quicker to compare with the ledger's.
            elif stamp:
                found[path] = stamp
                self._watcher.watch(path)

    def _stamp_of_unusual(self, path: str, child: os.DirEntry[str]) -> Stamp | None:
        """Of a database, or of anything that is not a plain file."""
        if child.is_file(follow_symlinks=False) or (
            os.path.isfile(child) and Path(os.path.realpath(child)).is_relative_to(self._folder)
        ):
            return stamp_at(self._folder, path)
        self._leave_out(path, _ONLY_FILES)
        return None

    def _enters(self, path: str) -> bool:
        if path in self._without or not self._is_portable(path):
            return False
        if is_link(self._folder / path):
            self._leave_out(path[:-1], _ONLY_FILES)
            return False
        self._watcher.watch(path)
        return True

    def _is_portable(self, path: str) -> bool:
        try:
            portable(path.removesuffix("/").rpartition("/")[2])
        except NbdistError as error:
            self._leave_out(path, str(error))
            return False
        return True

    def _on_error(self, prefix: str, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            self._leave_out(prefix, f"It cannot be read ({error.strerror}).")


def is_link(place: str | Path) -> bool:
    """A junction counts as one."""
    try:
        facts = os.lstat(place)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISLNK(facts.st_mode) or getattr(facts, "st_reparse_tag", 0) == 0xA0000003
