"""One machine's copy of a share: noting what has changed in it, and reading it for others."""

import contextlib
import itertools
import os
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from nbdist.disk.copying import Pulse, explained, hash_stream
from nbdist.disk.walking import is_clutter
from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.aside import AsideCopies
from nbdist.features.share.describing import QUIET, Describer, WhileHashing
from nbdist.features.share.file_events import FileEvents
from nbdist.features.share.ledger import Ledger, LedgerEntry
from nbdist.features.share.open_files import OpenFiles, without_length_limit
from nbdist.features.share.rule import LAPTOP, Version, key_of
from nbdist.features.share.scanning import Scanner, has_journal, stamp_at
from nbdist.machine.folders import config_folder, log_folder
from nbdist.wording import first_few

_PAGE = 1000


class Copy:
    def __init__(self, site: m.Site) -> None:
        self.site, self.ledger, folder = site, Ledger(Path(site.ledger)), Path(site.folder)
        self.folder = without_length_limit(folder)
        self.shown = site.shown
        self.events, self.open_files = FileEvents(site.ledger), OpenFiles()
        self.aside = AsideCopies(site, self.events, self.open_files)
        ours = [it.resolve() for it in (config_folder(), log_folder())]  # Keys are among them.
        inner = [it.relative_to(folder) for it in ours if it.is_relative_to(folder)]
        self.without = [*site.without, *(it.as_posix() for it in inner)]
        self._scanner = Scanner(self.folder, self.without, self._leave_out)
        self._describer = Describer(self.folder, site.ledger, self.events, self.open_files)
        self._left_out: set[str] = set()
        self._unsaid: dict[str, list[str]] = {}  # What was left out, by the reason.
        self._unsettled: dict[str, int] = {}  # Sizes of the files being written at the last scan.
        self.held_back: dict[str, bytes | None] = {}  # By path: a digest that found it open.
        self.while_hashing: WhileHashing | None = None
        self._drive = self._find_drive()

    @contextlib.contextmanager
    def turn(self, pulse: Pulse) -> Iterator[None]:
        """The share opens files only in its turn, so any other that is open is a program's."""
        with self.ledger.turn(pulse), self.events.held_open():
            self.open_files.forget()
            yield

    def open(self, pulse: Pulse, *, laptop: bool, trusted: bool) -> None:
        """Unless `trusted`, what happened here since the last scan replaces and deletes nothing."""
        ledger = self.ledger
        with explained("make the folder", self.site.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            is_bare = all(map(is_clutter, os.listdir(self.folder)))  # As a mount point may be.
        self._drive = self._find_drive()
        with ledger.turn(pulse):
            if not (trusted and ledger.copy) or (is_bare and ledger.stamps):
                found = self._scanner.stamps(pulse)
                removed = tuple(it.path for it in self.events.all("removed"))
                for path, _ in ledger.stamps.items() - found.items():
                    if path in found or not path.startswith(removed):
                        ledger.forget(key_of(path))
                ledger.rename_copy(LAPTOP if laptop else "")
                self.events.begin()

    def check_drive(self) -> None:
        """The files of a drive that was unplugged look deleted. Needs the ledger's turn."""
        drive = self._find_drive()
        if drive is not None and drive == self._drive and not self._has_lost_originals():
            return
        files = [(path, stamp) for path, stamp in self.ledger.stamps.items() if stamp]
        # A drive that comes back may have another number.
        is_back = any((stamp_at(self.folder, path) or ())[:2] == it[:2] for path, it in files)
        if files and not is_back:
            raise NbdistError(
                f"{self.site.folder} is gone, or its drive is, and the other copies keep their "
                "files: bring it back, or stop the share and begin it again."
            )
        self._drive = drive

    def _has_lost_originals(self) -> bool:
        """Whoever clears a data set off a PC does not mean to delete the laptop's."""
        if self.ledger.copy.startswith(LAPTOP) or self.folder.is_dir():
            return False
        clocks = (it.version.clock for it in self.ledger.holdings.values() if it.stamp)
        return any(copy.startswith(LAPTOP) for clock in clocks for copy in clock)

    def _find_drive(self) -> int | None:
        """A cell may delete the shared folder, though not the working folder, to start afresh."""
        for place in [self.folder] if self.site.name == "." else [self.folder, self.folder.parent]:
            with contextlib.suppress(OSError):
                return place.stat().st_dev
        return None

    def scan(self, pulse: Pulse, amid_writes: bool = False, at_rest: bool = False) -> m.State:
        ledger = self.ledger
        with self.turn(pulse):
            self.check_drive()
            # The rank that put files aside may have crashed, or may run no further cell.
            notes = [] if amid_writes else self.aside.settle(time.time_ns() if at_rest else 0)
            if self.note_changes(pulse, amid_writes):
                self.note_removals(amid_writes)
            for path, _ in [] if amid_writes else self.events.all("named"):
                if not self.open_files.is_open(self.folder / path):  # Its next wait is news.
                    self.events.drop("named", path)
            unsaid, self._unsaid = self._unsaid, {}
            notes += [f"Not shared: {first_few(paths)}. {why}" for why, paths in unsaid.items()]
            return m.State(ledger.copy, ledger.serial, notes, self.renames())

    def renames(self) -> list[rule.Rename]:
        names = (key_of(it.path).partition("*") for it in self.events.all("moved")[-_PAGE:])
        return [rule.Rename(old, new, self.ledger.copy) for old, _, new in names]

    def note_changes(self, pulse: Pulse, amid_writes: bool = False, folder: str = "") -> bool:
        """False if deletions wait for a file that is being written. Needs the ledger's turn."""
        ledger, found = self.ledger, self._scanner.stamps(pulse)
        if has_changed := found != ledger.stamps:
            self.check_drive()
        mapped = set() if amid_writes else {key_of(it.path) for it in self.events.all("mapped")}
        if not (has_changed or mapped):
            return True
        unsettled, waiting = dict[str, int](), False
        for path, stamp in found.items():
            unchanged = ledger.stamps.get(path) == stamp and not (mapped and key_of(path) in mapped)
            if unchanged or not key_of(path).startswith(key_of(folder)):
                continue
            held = ledger.holdings.get(key_of(path))
            if held and held.stamp is not None and held.path != path and held.path in found:
                self._leave_out(path, f"Windows and macOS take it for {held.path}: rename one.")
                continue
            if amid_writes and stamp and not self._describer.looks_whole(path, stamp):
                size, last_size = unsettled.setdefault(path, stamp[0]), self._unsettled.get(path)
                if not self._describer.is_log(path, size, last_size):
                    waiting |= not self._describer.is_status_file(path, size, last_size)
                    continue
            if amid_writes and rule.is_laptops_own(path) and not ledger.copy.startswith(LAPTOP):
                continue  # The laptop would refuse it, and most are libraries' temporary files.
            try:
                self.note(path, pulse)
            except OSError as error:
                if not amid_writes and os.path.lexists(self.folder / path):
                    self._leave_out(path, f"It cannot be read ({error.strerror}).")
        self._unsettled = unsettled
        if not waiting:  # An old checkpoint stays until the one that replaces it is whole.
            for path in ledger.stamps.keys() - found.keys():
                if key_of(path).startswith(key_of(folder)):
                    self._note_absence(path, pulse)
        return not waiting

    def _note_absence(self, path: str, pulse: Pulse) -> None:
        with contextlib.suppress(OSError):
            if stamp_at(self.folder, path) is None:
                self.note(path, pulse)
                return
        self.ledger.put(LedgerEntry(self.ledger.holdings[key_of(path)].version, path, None))

    def note_removals(self, amid_writes: bool) -> None:
        """Tell of the folders that ranks here removed or renamed. Needs the ledger's turn."""
        ledger = self.ledger
        renamed, removed = self.events.all("renamed"), self.events.all("removed")
        for moved, (path, when) in [(True, it) for it in renamed] + [(False, it) for it in removed]:
            if amid_writes and (self.folder / path).is_dir() and time.time_ns() - when < QUIET:
                continue  # The event comes before the deed.
            name = unicodedata.normalize("NFC", path)
            news = rule.removal(name, ledger.copy, when, moved)
            ledger.put(LedgerEntry(news, news.path, None))
            for held in ledger.inside(path):
                if stamp_at(self.folder, held.path) is not None:
                    self.renew(held)
            self.events.drop("renamed" if moved else "removed", path, when)

    def note(self, path: str, pulse: Pulse) -> LedgerEntry | None:
        """Bring the ledger's entry up to date with the disk. Needs the ledger's turn."""
        ledger, place = self.ledger, self.folder / path
        held, stamp = ledger.holdings.get(key_of(path)), stamp_at(self.folder, path)
        is_known_gone = held is None or (held.version.digest is None and held.stamp is None)
        if stamp is None and is_known_gone:
            return held
        mapped = self.events.time_of("mapped", path) if held and held.stamp else 0
        if held and stamp is not None and (held.path, held.stamp) == (path, stamp) and not mapped:
            return held
        is_unmapped = mapped and not self.open_files.is_open(place)  # Asked before it is read.
        version = Version(unicodedata.normalize("NFC", path), self._next_clock(path))
        if stamp:
            stamp, version = self._describer.describe(
                path, version, stamp, pulse, self.while_hashing
            )
        elif stamp is not None:
            version = replace(version, digest=b"", modified=os.stat(place).st_mtime_ns)
        elif held and not self._went_with_folder(held):
            version = replace(version, modified=time.time_ns())  # It may only have moved.
        if is_unmapped:
            self.events.drop("mapped", path, mapped)
        if held and has_journal(held.stamp) and not has_journal(stamp):
            self._describer.drop_snapshot(path)
        if held and _is_unchanged(held, LedgerEntry(version, path, stamp)):
            ledger.put(holding := replace(held, stamp=stamp))
            return holding
        ledger.put(holding := LedgerEntry(version, path, stamp, own=True))
        if stamp is not None:
            self.keep_folders_of(path)
        return holding

    def _next_clock(self, path: str) -> rule.Clock:
        held = self.ledger.holdings.get(key_of(path))
        before = held.version if held else None
        clock = rule.advanced(before, self.ledger.copy, time.time_ns() // 10**6)
        return rule.merged(clock, self.ledger.removals_over(path))

    def _went_with_folder(self, held: LedgerEntry) -> bool:
        if not rule.outlives(held.version, self.ledger.removals_over(held.path)):
            return True
        when, folders = self.events.time_of, rule.folders_above(held.path)
        return any(when("removed", it) or when("renamed", it) for it in folders)

    def renew(self, held: LedgerEntry) -> None:
        """Make it outlive its own deletion elsewhere, and the known removals of its folders."""
        digest = held.version.digest or b""
        version = replace(held.version, clock=self._next_clock(held.path), digest=digest)
        self.ledger.put(replace(held, version=version))

    def is_left_over(self, held: LedgerEntry) -> bool:
        """Whether it is a deleted folder, which is here only for the files that are still in it."""
        removals = self.ledger.removals_over(held.path) if held.stamp == () else None
        return removals is not None and not rule.outlives(held.version, removals)

    def keep_folders_of(self, path: str) -> None:
        for folder in rule.folders_above(path):
            if (held := self.ledger.holdings.get(key_of(folder))) and self.is_left_over(held):
                self.renew(held)

    def _leave_out(self, path: str, why: str) -> None:
        if path not in self._left_out:
            self._left_out.add(path)
            self._unsaid.setdefault(why, []).append(self.shown(path))

    def changes(self, since: int, pulse: Pulse) -> m.Changes:
        with self.ledger.turn(pulse):
            page = list(itertools.islice(self.ledger.since(since), _PAGE))
            complete = len(page) < _PAGE
            until = self.ledger.serial if complete else page[-1][0]
        told = [it.version for _, it in page if it.stamp is not None or it.version.digest is None]
        return m.Changes(told, until, complete)

    def common_beginning(self, want: m.Want, pulse: Pulse) -> int:
        """This and `read` need the ledger's turn."""
        if want.held:
            with contextlib.suppress(OSError), self._open(want.version) as file:
                if hash_stream(file, want.held.size, pulse) == want.held.digest:
                    return want.held.size
        return 0

    def read(self, version: Version, offset: int, size: int) -> bytes | None:
        try:
            with self._open(version) as file:
                file.seek(offset)
                data = file.read(size)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            if not os.path.isfile(self.folder / version.path):  # Windows is deleting it.
                return None
            raise NbdistError(
                f"Cannot read {self.shown(version.path)} ({error.strerror}): "
                "check its permissions, and that no program holds it open."
            ) from None
        return data if len(data) == size else None

    def _open(self, version: Version) -> BinaryIO:
        """Only what the share itself has listed, whatever is asked for."""
        held = self.ledger.holdings.get(key_of(version.path))
        if held is None or not held.stamp:
            raise FileNotFoundError(version.path)
        return self._describer.content(held.path, held.stamp)


def _is_unchanged(old: LedgerEntry, new: LedgerEntry) -> bool:
    """Writing the same bytes again is a change: it outlives a deletion that was made elsewhere."""
    if (old.path, old.version.digest) != (new.path, new.version.digest) or new.stamp == ():
        return False
    return not (old.stamp and new.stamp) or has_journal(old.stamp) or old.stamp[1] == new.stamp[1]
