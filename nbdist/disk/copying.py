"""Hashing files, and writing them so that only a whole, verified one takes its name."""

import contextlib
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from nbdist.disk.paths import inside, portable
from nbdist.errors import NbdistError
from nbdist.protocol.chunks import CHUNK_BYTES, Entry

PARTIAL_SUFFIX = ".nbdist-part"

Pulse = Callable[[], object]  # Called often during long work. It may raise, to end that work.

_SETTLED_SECONDS = 3  # Some file systems stamp times this coarsely.
_SYNC_BYTES = 16 * CHUNK_BYTES
_syncer = ThreadPoolExecutor(1, "nbdist-sync")


@contextlib.contextmanager
def explained(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NbdistError(
            f"Cannot {action} {path} ({error.strerror or error}): check the path, the free space "
            "and the permissions, and that no program holds it open."
        ) from None


def chunks_of(file: BinaryIO, size: int, pulse: Pulse) -> Iterator[bytes]:
    """Nothing beyond `size` is read, so that a log that is still growing can be copied."""
    file.seek(0)
    for offset in range(0, max(size, 1), CHUNK_BYTES):
        pulse()
        yield file.read(min(CHUNK_BYTES, size - offset))


def hash_stream(file: BinaryIO, size: int, pulse: Pulse = lambda: None) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks_of(file, size, pulse):
        digest.update(chunk)
    return digest.digest()


def resting_stamp(facts: os.stat_result) -> tuple[int, ...] | None:
    """Any later write changes it. None for a file that was written a moment ago."""
    if time.time() - facts.st_mtime <= _SETTLED_SECONDS:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def describe_file(folder: Path, path: str, pulse: Pulse, lazy: bool = False) -> Entry:
    """With `lazy`, a large file at rest is not hashed yet."""
    with explained("read", path), open(folder / path, "rb") as file:
        facts = os.fstat(file.fileno())
        stamp = resting_stamp(facts) if facts.st_size > CHUNK_BYTES else None
        known = _memo(folder / path, stamp) if stamp else []
        if not known and not (lazy and stamp):
            known.append(hash_stream(file, facts.st_size, pulse))
    executable = sys.platform != "win32" and bool(facts.st_mode & 0o100)
    return Entry(path, facts.st_size, known[0] if known else b"", executable)


@functools.lru_cache(maxsize=4096)
def _memo(file: Path, stamp: tuple[int, ...]) -> list[bytes]:
    """Where the hash of this state of a large file is kept."""
    return []


def is_current(folder: Path, entry: Entry, pulse: Pulse) -> bool:
    """Without a digest, only the size is compared."""
    path = portable(entry.path)
    place = inside(folder, path)
    with explained("read", path):
        if not place.is_file() or place.stat().st_size != entry.size:
            return False
    return not entry.digest or describe_file(folder, path, pulse).digest == entry.digest


class Draft:
    """A file on its way in, under a temporary name. It is hashed as it is written."""

    def __init__(self, place: Path) -> None:
        self.place, self.size, self.digest = place, 0, hashlib.sha256()
        self._file = place.open("xb")
        self._syncing: Future[None] | None = None
        self._synced = 0

    def add(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self.digest.update(data)
        self.size += len(data)
        is_syncing = self._syncing and not self._syncing.done()
        if self.size - self._synced >= _SYNC_BYTES and not is_syncing:
            self._await_sync()  # Syncing along the way keeps the link from idling at the end.
            self._synced, self._syncing = self.size, _syncer.submit(os.fsync, self._file.fileno())

    def seal(self, digest: bytes, flush: bool) -> bool:
        """Close it. False unless it has this digest, and is still the file at its place."""
        is_ours = os.path.samestat(os.fstat(self._file.fileno()), self.place.stat())
        self._await_sync()
        if flush:
            self._file.flush()
            os.fsync(self._file.fileno())
        self._file.close()
        return is_ours and self.digest.digest() == digest

    def make_executable(self) -> None:
        mode = self.place.stat().st_mode
        self.place.chmod(mode | (mode & 0o444) >> 2)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._await_sync()
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            self.place.unlink()

    def _await_sync(self) -> None:
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()
