"""One machine's copy of a share: noting what has changed in it, and reading it for others."""

import contextlib
import itertools
import os
import sys
import time
import unicodedata
import zipfile
from pathlib import Path

from nbdist.disk.copying import Pulse, explained, hash_stream
from nbdist.disk.leaving_out import is_clutter
from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share.ledger import Holding, Ledger, Stamp
from nbdist.features.share.rule import LAPTOP, Version, advanced, key_of
from nbdist.features.share.survey import Survey, stamp_at, stamp_of
from nbdist.machine.folders import config_folder, log_folder
from nbdist.wording import first_few

_PAGE = 1000
_SECOND = 10**9
_TICK = _SECOND // 40  # Two writes this close together may leave the same stamp.
_QUIET = 3 * _SECOND // 2  # A file that has rested so long is taken to be whole.
_TRICKLE_BYTES = 2**20  # A log grows by less between two scans, and a checkpoint by more.


class Copy:
    def __init__(self, site: m.Site) -> None:
        self.site, self.folder, self.ledger = site, Path(site.folder), Ledger(Path(site.ledger))
        ours = [it.resolve() for it in (config_folder(), log_folder())]  # Keys are among them.
        inner = [it.relative_to(self.folder) for it in ours if it.is_relative_to(self.folder)]
        self.without = [*site.without, *(it.as_posix() for it in inner)]
        self._survey = Survey(self.folder, self.without, self._leave_out)
        self._left_out: set[str] = set()
        self._unsaid: dict[str, list[str]] = {}  # What was left out, by the reason.
        self._unsettled: dict[str, int] = {}  # Sizes of the files being written at the last scan.
        self._count = 0, 0  # A serial, and the number of files then.
        self._drive = self._find_drive()

    def shown(self, path: str) -> str:
        return path if self.site.name == "." else f"{self.site.name}/{path}"

    def open(self, pulse: Pulse, *, laptop: bool, trusted: bool) -> None:
        """Unless `trusted`, what happened here since the last scan replaces and deletes nothing."""
        ledger = self.ledger
        with explained("make the folder", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            is_bare = all(map(is_clutter, os.listdir(self.folder)))  # As a mount point may be.
        self._drive = self._find_drive()
        with ledger.turn(pulse):
            if not (trusted and ledger.copy) or (is_bare and ledger.stamps):
                found = self._survey.stamps(pulse)
                for path, _ in ledger.stamps.items() - found.items():
                    ledger.forget(key_of(path))
                ledger.rename_copy(LAPTOP if laptop else "")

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
                f"{self.folder} is gone, or its drive is, and the other copies keep their files: "
                "bring it back, or stop the share and begin it again."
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

    def scan(self, pulse: Pulse, amid_writes: bool = False) -> m.State:
        ledger = self.ledger
        with ledger.turn(pulse):
            found = self._survey.stamps(pulse)
            if found != ledger.stamps:
                self.check_drive()
                self._note_changes(found, pulse, amid_writes)
            if self._count[0] != ledger.serial:
                self._count = ledger.serial, sum(map(bool, ledger.stamps.values()))
            unsaid, self._unsaid = self._unsaid, {}
            notes = [f"Not shared: {first_few(paths)}. {why}" for why, paths in unsaid.items()]
            return m.State(ledger.copy, ledger.serial, self._count[1], notes)

    def _note_changes(self, found: dict[str, Stamp], pulse: Pulse, amid_writes: bool) -> None:
        ledger, unsettled, waiting = self.ledger, {}, False
        for path in [path for path, stamp in found.items() if ledger.stamps.get(path) != stamp]:
            stamp, held = found[path], ledger.holdings.get(key_of(path))
            if held and held.stamp is not None and held.path != path and held.path in found:
                self._leave_out(path, f"Windows and macOS take it for {held.path}: rename one.")
                continue
            if amid_writes and stamp and not self._looks_whole(path, stamp):
                unsettled[path] = stamp[0]
                if not self._is_log(path, stamp):
                    waiting = True
                    continue
            try:
                self.note(path, pulse)
            except OSError as error:
                self._leave_out(path, f"It cannot be read ({error.strerror}).")
        self._unsettled = unsettled
        if not waiting:  # An old checkpoint stays until the one that replaces it is whole.
            for path in ledger.stamps.keys() - found.keys():
                self._note_absence(path, pulse)

    def _looks_whole(self, path: str, stamp: Stamp) -> bool:
        return abs(time.time_ns() - stamp[1]) > _QUIET and not _is_cut_archive(self.folder / path)

    def _is_log(self, path: str, stamp: Stamp) -> bool:
        """Such a file never rests, and any beginning of it is of use."""
        before = self._unsettled.get(path)
        trickles = before is not None and stamp[0] > 0 and abs(stamp[0] - before) < _TRICKLE_BYTES
        return trickles and not _is_cut_archive(self.folder / path)

    def _note_absence(self, path: str, pulse: Pulse) -> None:
        with contextlib.suppress(OSError):
            if stamp_at(self.folder, path) is None:
                self.note(path, pulse)
                return
        self.ledger.put(Holding(self.ledger.holdings[key_of(path)].version, path, None))

    def note(self, path: str, pulse: Pulse) -> Holding | None:
        """Bring the ledger's entry up to date with the disk. Needs the ledger's turn."""
        held, stamp = self.ledger.holdings.get(key_of(path)), stamp_at(self.folder, path)
        before = held.version if held else None
        if stamp is None and not (before and before.digest is not None):
            return held
        if held and stamp is not None and (held.path, held.stamp) == (path, stamp):
            return held
        clock = advanced(before, self.ledger.copy, time.time_ns() // 10**6)
        name = unicodedata.normalize("NFC", path)
        if stamp is None:
            version = Version(name, clock)
        elif path.endswith("/"):
            version = Version(name, clock, b"", 0, os.stat(self.folder / path).st_mtime_ns)
        else:
            stamp, version = self._describe(path, Version(name, clock), stamp, pulse)
        if held and held.path == path and held.version.digest == version.digest:
            version = held.version
        self.ledger.put(holding := Holding(version, path, stamp))
        return holding

    def _describe(
        self, path: str, blank: Version, seen: Stamp, pulse: Pulse
    ) -> tuple[Stamp, Version]:
        if 0 <= (age := time.time_ns() - seen[1]) < _TICK:
            time.sleep((_TICK - age) / _SECOND)
        facts = os.stat(self.folder / path)
        stamp, size, modified = stamp_of(facts), facts.st_size, facts.st_mtime_ns
        coarse = modified % _SECOND == 0 and abs(time.time_ns() - modified) < 3 * _SECOND
        with open(self.folder / path, "rb") as file:
            digest = hash_stream(file, size, pulse)
        executable = sys.platform != "win32" and bool(facts.st_mode & 0o100)
        version = Version(blank.path, blank.clock, digest, size, modified, executable)
        # A drive that counts whole seconds hides a second write, so such a file is read again.
        return (*stamp, 0) if coarse else stamp, version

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
        if want.held:
            with contextlib.suppress(OSError), open(self._place_of(want.version), "rb") as file:
                if hash_stream(file, want.held.size, pulse) == want.held.digest:
                    return want.held.size
        return 0

    def read(self, span: m.Span) -> bytes | None:
        # Opened each time: on Windows, an open file cannot be replaced by the code that writes it.
        try:
            with open(self._place_of(span.version), "rb") as file:
                file.seek(span.offset)
                data = file.read(span.length)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise NbdistError(
                f"Cannot read {self.shown(span.version.path)} ({error.strerror}): "
                "check its permissions, and that no program holds it open."
            ) from None
        return data if len(data) == span.length else None

    def _place_of(self, version: Version) -> Path:
        """Only what the share itself has listed, whatever is asked for."""
        held = self.ledger.holdings.get(key_of(version.path))
        if held is None or not held.stamp:
            raise FileNotFoundError(version.path)
        return self.folder / held.path


def _is_cut_archive(file: Path) -> bool:
    """As the file of a torch.save that has not ended is."""
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        return stream.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(stream)
    return False
