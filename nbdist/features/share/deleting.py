"""Deleting files and folders from a copy, and sparing those that a program has open."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator

from msgspec.structs import replace

from nbdist.disk.copying import Pulse
from nbdist.disk.walking import DISPOSABLE
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.databases import companions_of
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.ledger import LedgerEntry
from nbdist.features.share.rule import Version
from nbdist.wording import first_few

_PATIENCE_SECONDS = 1  # A virus scanner or an indexer holds a new file for a moment.
_TIME_LAG = 16 * 10**6  # A file's time may be a tick behind the clock.
_COARSE_TIME_LAG = 2 * 10**9  # On a drive that counts whole seconds.


class InUse(Exception):
    """The receipt lists the file as waiting."""


class Deleter:
    """For one turn at the ledger."""

    def __init__(self, copy: Copy, pulse: Pulse, guarded: bool, receipt: m.Receipt) -> None:
        self._copy, self._ledger, self._folder = copy, copy.ledger, copy.folder
        self._pulse, self._guarded, self._receipt = pulse, guarded, receipt
        self._patience: float = _PATIENCE_SECONDS
        self._named: set[str] = set()

    def check_closed(self, path: str) -> None:
        """Comes before any file is replaced or deleted."""
        while self._copy.open_files.is_open(self._folder / path):
            if self._patience <= 0 or self._copy.events.time_of("named", path):
                self._receipt.waiting.append(path)
                raise InUse
            time.sleep(0.25)
            self._patience -= 0.25

    def delete(self, held: LedgerEntry, version: Version) -> None:
        if held.path.endswith("/"):  # It goes once it is empty.
            self._ledger.put(LedgerEntry(version, held.path, held.stamp))
        else:
            self._unlink(held)
            self._ledger.put(LedgerEntry(version, held.path, None))

    def delete_companions(self, path: str) -> None:
        """SQLite would apply an old journal to the next database of that name."""
        for ending in companions_of(self._folder / path):
            (self._folder / (path + ending)).unlink()

    def _unlink(self, held: LedgerEntry) -> None:
        self.check_closed(held.path)
        self._copy.aside.forget(held.version)
        with dated(self._copy, held.version):
            self.delete_companions(held.path)
            (self._folder / held.path).unlink()
        self._receipt.changed += 1

    def spares(self, folder: LedgerEntry, deletion: Version) -> bool:
        """Whether a folder stays, as it may only have moved and files from here would be lost."""
        inside = self._ledger.inside(folder.path) if deletion.modified and not folder.stamp else []
        own = [it.path for it in inside if it.own and it.stamp and self._may_delete(it)]
        own = [it for it in own if it not in self._receipt.waiting]
        if not own:
            return False
        self._ledger.put(LedgerEntry(deletion, folder.path, ()))
        self._copy.keep_folders_of(folder.path)
        self._receipt.has_news = True
        self._tell_that_it_stays(folder.path, own)
        return True

    def apply_removal(self, removal: Version) -> None:
        """What was in the folder then goes with it. What was written here since outlives it."""
        folder, copy, gone, newer = rule.removed_folder(removal), self._copy, [], []
        if (self._folder / folder).is_dir() or self._ledger.inside(folder):
            copy.note_changes(self._pulse, folder=folder)
        # A folder that was removed before this copy took part was not this one.
        when = removal.modified if removal.modified > copy.events.time_of("began") else 0
        waiting, stranded = len(self._receipt.waiting), []
        for held in self._ledger.inside(folder):
            if rule.outlives(held.version, removal.clock) or not self._may_delete(held):
                continue
            is_older = (touched := self._last_touched(held)) < when
            if is_older and held.stamp and not removal.moved:
                with contextlib.suppress(InUse):
                    self._unlink(held)
                    gone.append(held.path)
            elif not (held.stamp or is_older):
                newer.append(held)
            # Of another's file, its writer knows the time.
            elif held.stamp and held.own and held.path not in self._receipt.waiting:
                newer.append(held)
                # One disk would have it too only if it was begun afresh, and surely later.
                is_fresh = held.version.cell and touched > when + 2 * _TIME_LAG
                if when and (removal.moved or not is_fresh):
                    stranded.append(held.path)
        if len(self._receipt.waiting) > waiting:  # So that it is still news when it comes again.
            removal = replace(removal, clock={it: n - 1 for it, n in removal.clock.items()})
        self._ledger.put(LedgerEntry(removal, removal.path, None))
        for path in gone:
            copy.note(path, self._pulse)
        for held in newer:
            copy.renew(held)
            copy.keep_folders_of(held.path)
        self._receipt.has_news |= bool(gone or newer)
        self._tell_that_it_stays(folder, stranded)

    def _tell_that_it_stays(self, folder: str, files: list[str]) -> None:
        if files := [it for it in files if it not in self._named]:
            self._named.update(files)
            self._receipt.notes.append(
                f"{self._copy.shown(folder)} was renamed or deleted on a machine that lacked the "
                f"latest {first_few(list(map(self._copy.shown, files)))}, so it stays to hold that."
            )

    def _may_delete(self, held: LedgerEntry) -> bool:
        return not (self._guarded and rule.is_laptops_own(held.path))

    def _last_touched(self, held: LedgerEntry) -> int:
        """The latest time at which it may have been written, or have got its name."""
        events, names = self._copy.events, {held.path, *rule.folders_above(held.path)}
        times = [events.time_of("placed", it) for it in names]
        if not held.stamp:
            return max(*times, events.time_of("made", held.path))
        if events.time_of("mapped", held.path):
            return time.time_ns()
        place = self._folder / held.path
        for facts in (os.stat(f"{place}{it}") for it in ("", *companions_of(place))):
            times.append(max(facts.st_mtime_ns, facts.st_ctime_ns) + time_lag(facts.st_mtime_ns))
        return max(times)

    def remove_left_over_folders(self) -> None:
        left_over = filter(self._copy.is_left_over, self._ledger.holdings.values())
        for held in sorted(left_over, key=lambda it: -len(it.path)):
            place = self._folder / held.path
            with contextlib.suppress(OSError):  # The next deletion tries again.
                if self._may_delete(held) and DISPOSABLE.issuperset(os.listdir(place)):
                    with dated(self._copy, gone := Version(held.version.path, held.version.clock)):
                        shutil.rmtree(place)
                    self._ledger.put(LedgerEntry(gone, held.path, None))


def time_lag(modified: int) -> int:
    """How much later than that time a file may have been written."""
    return _TIME_LAG if modified % 10**9 else _COARSE_TIME_LAG


@contextlib.contextmanager
def dated(copy: Copy, version: Version) -> Iterator[None]:
    """Trainer finds its oldest checkpoint by the folders' times, so arrival must not count."""
    parent = (copy.folder / version.path).parent
    before = parent.stat().st_mtime_ns if parent.is_dir() else 0
    if not before:
        folders = rule.folders_above(version.path.removesuffix("/"))
        missing = [it for it in folders if not (copy.folder / it).is_dir()]
        noted = {it: copy.note(it, lambda: None) for it in missing}  # It may be newly deleted.
        parent.mkdir(parents=True, exist_ok=True)
        for path, held in noted.items():  # Or a scan would take it for one that was made again.
            copy.ledger.put(LedgerEntry(held.version if held else Version(path, {}), path, ()))
    yield
    if parent != copy.folder:
        with contextlib.suppress(OSError):
            os.utime(parent, ns=(latest := max(before, version.modified), latest))
