"""Reading one file to make a version of it, and judging whether it is still being written."""

import contextlib
import hashlib
import sys
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from nbdist.disk.copying import Pulse, hash_stream
from nbdist.features.share.databases import take_snapshot
from nbdist.features.share.file_events import FileEvents
from nbdist.features.share.ledger import Stamp
from nbdist.features.share.open_files import OpenFiles
from nbdist.features.share.rule import Version, key_of
from nbdist.features.share.scanning import has_journal, stamp_at

_SECOND = 10**9
_TICK = _SECOND // 40  # Two writes this close together may leave the same stamp.
QUIET = 3 * _SECOND // 2  # A file that has rested so long is taken to be whole.
_TRICKLE_BYTES = 2**20  # A log grows by less between two scans, and a checkpoint by more.
_SNAPSHOT_TRIES = 5
_SAVED_WHOLE = ".pt", ".pth", ".bin", ".ckpt", ".safetensors"  # By code that Python cannot audit.

# Given a version that lacks its digest, and a way to open its file.
WhileHashing = Callable[[Version, Callable[[], BinaryIO]], contextlib.AbstractContextManager[None]]


class Describer:
    def __init__(
        self, folder: Path, ledger: str, events: FileEvents, open_files: OpenFiles
    ) -> None:
        self._folder, self._open_files, self._events = folder, open_files, events
        self._snapshots = Path(ledger).with_suffix(".snapshots")

    def looks_whole(self, path: str, stamp: Stamp) -> bool:
        return abs(time.time_ns() - stamp[1]) > QUIET and not self._is_cut_archive(path)

    def is_log(self, path: str, size: int, last_size: int | None) -> bool:
        """Such a file grows without rest, and any beginning of it is of use."""
        grows = last_size is not None and 0 < size - last_size < _TRICKLE_BYTES
        return grows and not self._is_cut_archive(path)

    def is_status_file(self, path: str, size: int, last_size: int | None) -> bool:
        """One that is small and written over and over, so that nothing may wait for it."""
        is_small = last_size is not None and 0 < size < _TRICKLE_BYTES
        return is_small and not self._is_cut_archive(path)

    def _is_cut_archive(self, path: str) -> bool:
        """As the file of a torch.save that has not ended is."""
        with contextlib.suppress(OSError), self._open_files.read(self._folder / path) as stream:
            return stream.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(stream)
        return False

    def content(self, path: str, stamp: Stamp) -> BinaryIO:
        """What the other copies are to hold."""
        place = self._snapshot_of(path) if has_journal(stamp) else self._folder / path
        return self._open_files.read(place)

    def describe(
        self, path: str, blank: Version, seen: Stamp, pulse: Pulse, meanwhile: WhileHashing | None
    ) -> tuple[Stamp, Version]:
        place = self._folder / path
        if 0 <= (age := time.time_ns() - last_modified(seen)) < _TICK:
            time.sleep((_TICK - age) / _SECOND)
        if self._open_files.is_mapped(place):
            self._events.add("mapped", path)
        stamp = self._steady_stamp(path)
        size = self._snapshot_of(path).stat().st_size if has_journal(stamp) else stamp[0]
        modified = last_modified(stamp)
        coarse = modified % _SECOND == 0 and abs(time.time_ns() - modified) < 3 * _SECOND
        content = partial(self.content, path, stamp)
        beside = meanwhile(replace(blank, size=size), content) if meanwhile else None
        with content() as file, beside or contextlib.nullcontext():
            digest = hash_stream(file, size, pulse)
        executable = sys.platform != "win32" and bool(place.stat().st_mode & 0o100)
        version = Version(blank.path, blank.clock, digest, size, modified, executable)
        # A drive that counts whole seconds hides a second write, so such a file is read again.
        return (*stamp, 0) if coarse else stamp, self._with_cell(path, version)

    def _steady_stamp(self, path: str) -> Stamp:
        """A database with a journal is left with a snapshot that has this stamp."""
        for _ in range(_SNAPSHOT_TRIES):
            if (stamp := stamp_at(self._folder, path)) is None:
                raise FileNotFoundError(path)
            if not has_journal(stamp):
                return stamp
            take_snapshot(self._folder / path, self._snapshot_of(path))
            if stamp_at(self._folder, path) == stamp:
                return stamp
        raise OSError(0, "it is a database that never rests")

    def _snapshot_of(self, path: str) -> Path:
        return self._snapshots / hashlib.sha256(key_of(path).encode()).hexdigest()[:16]

    def drop_snapshot(self, path: str) -> None:
        self._snapshot_of(path).unlink(missing_ok=True)

    def _with_cell(self, path: str, version: Version) -> Version:
        """Unchanged, unless the latest cell wrote the file whole."""
        events = self._events
        for cell, began in events.all("cell"):
            if written := events.time_of("written", path):
                events.drop("written", path, written)  # A later version only adds to this one.
            is_whole = written > began or path.endswith(_SAVED_WHOLE)
            is_update = events.time_of("updated", path) > began or events.time_of("mapped", path)
            elapsed = max(version.modified, written) - began
            if is_whole and not is_update and elapsed > -_TICK:
                return replace(version, cell=cell, elapsed=elapsed)
        return version


def last_modified(stamp: Stamp) -> int:
    """A database's may be its journal's."""
    return max((stamp[1], *stamp[4::2]))
