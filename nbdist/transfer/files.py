"""Any number of files as one stream, so that small ones share a chunk."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from nbdist.disk.copying import PARTIAL_SUFFIX, Draft, Pulse, explained, hash_stream, resting_stamp
from nbdist.disk.paths import inside, portable
from nbdist.errors import NbdistError
from nbdist.machine.whole_files import replace
from nbdist.protocol.chunks import CHUNK_BYTES, Entry
from nbdist.transfer.ends import Segments, Sink, Source


class FileSource(Source):
    def __init__(self, folder: Path, entries: Sequence[Entry]) -> None:
        self._folder, self._entries = folder, entries
        self._segments = Segments(part for entry in entries for part in entry.parts)
        self.size = self._segments.starts[-1]

    def read(self, offset: int, size: int) -> memoryview:
        return memoryview(b"".join(self._piece(*it) for it in self._segments.within(offset, size)))

    def _piece(self, part: int, offset: int, size: int) -> bytes:
        entry, is_digest = self._entries[part // 2], part % 2
        # Opened each time: Windows would not let the code that writes it replace an open file.
        with explained("read", entry.path), open(inside(self._folder, entry.path), "rb") as file:
            if is_digest:
                return self._digest_of(file, entry.size)[offset : offset + size]
            if not (offset or entry.digest):
                if (facts := os.fstat(file.fileno())).st_size != entry.size:
                    raise _changed(entry.path)
                self._sent, self._stamp = hashlib.sha256(), resting_stamp(facts)
            file.seek(offset)
            if len(data := file.read(size)) < size:
                raise _changed(entry.path)
        if not entry.digest:
            self._sent.update(data)
        return data

    def _digest_of(self, file: BinaryIO, size: int) -> bytes:
        """What was sent may mix two versions of a file that did not rest, so that is read again."""
        has_rested = self._stamp and self._stamp == resting_stamp(os.fstat(file.fileno()))
        return self._sent.digest() if has_rested else hash_stream(file, size)


class FileSink(Sink):
    """Each file takes its name as soon as it is whole and verified."""

    def __init__(
        self,
        folder: Path,
        entries: Sequence[Entry],
        pulse: Pulse = lambda: None,
        always_flush: bool = False,
    ) -> None:
        self._folder, self._entries = folder, entries
        self._pulse, self._always_flush = pulse, always_flush
        self._segments = Segments(part for entry in entries for part in entry.parts)
        self._draft: Draft | None = None

    def write(self, offset: int, data: memoryview) -> None:
        try:
            for part, at, piece in self._segments.split(offset, data):
                self._pulse()
                with explained("write", (entry := self._entries[part // 2]).path):
                    self._write(entry, part % 2 == 1, at, piece)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._draft:
            self._draft.discard()
            self._draft = None

    def _write(self, entry: Entry, is_digest: bool, offset: int, piece: memoryview) -> None:
        if offset == 0 and not is_digest:
            self._begin(entry)
        if (draft := self._draft) is None:
            raise NbdistError(f"The transfer of {entry.path} was cut short: run it again.")
        if not is_digest:
            draft.add(piece)
            return
        self._digest += piece
        if len(self._digest) == draft.digest.digest_size:
            # Flushing is too slow for each of many small files.
            if not draft.seal(self._digest, self._always_flush or entry.size > CHUNK_BYTES):
                raise _changed(entry.path)
            if entry.executable:
                draft.make_executable()
            replace(draft.place, self._target)
            self._draft = None

    def _begin(self, entry: Entry) -> None:
        self.close()
        self._target = inside(self._folder, portable(entry.path))
        self._draft, self._digest = draft_for(self._folder, entry.path), entry.digest


def draft_for(folder: Path, path: str) -> Draft:
    target = inside(folder, portable(path))
    if target.is_dir():
        raise NbdistError(f"{path} is a folder in {folder}: rename one of the two.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # Always the same name, so the next attempt clears up after a process that was killed.
    tag = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    place = target.with_name(f".{tag}{PARTIAL_SUFFIX}")
    place.unlink(missing_ok=True)
    return Draft(place)


def _changed(path: str) -> NbdistError:
    return NbdistError(
        f"{path} changed while it was being copied, so the old copy was kept: "
        "try again once it is written."
    )
