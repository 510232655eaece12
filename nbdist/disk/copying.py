"""Reading files in chunks, and writing them so that only a whole, verified one takes the name."""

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
from nbdist.machine.whole_files import replace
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


def offsets(size: int) -> range:
    """Where each chunk starts. An empty file has one too."""
    return range(0, max(size, 1), CHUNK_BYTES)


def chunk_at(file: BinaryIO, offset: int, size: int) -> memoryview:
    """Nothing beyond `size` is read, so that a log that is still growing can be copied."""
    file.seek(offset)
    return memoryview(file.read(min(CHUNK_BYTES, size - offset)))


def hash_stream(file: BinaryIO, size: int, pulse: Pulse = lambda: None) -> bytes:
    digest = hashlib.sha256()
    for offset in offsets(size):
        pulse()
        digest.update(chunk_at(file, offset, size))
    return digest.digest()


def describe_file(folder: Path, path: str, pulse: Pulse) -> Entry:
    with explained("read", path), open(folder / path, "rb") as file:
        facts = os.fstat(file.fileno())
        settled = time.time() - facts.st_mtime > _SETTLED_SECONDS
        stamp = facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
        known = _memo(folder / path, stamp) if settled and facts.st_size > CHUNK_BYTES else []
        if not known:
            known.append(hash_stream(file, facts.st_size, pulse))
    executable = sys.platform != "win32" and bool(facts.st_mode & 0o100)
    return Entry(path, facts.st_size, known[0], executable)


@functools.lru_cache(maxsize=4096)
def _memo(file: Path, stamp: tuple[int, ...]) -> list[bytes]:
    """Where the hash of this state of a large file is kept."""
    return []


def is_current(folder: Path, entry: Entry, pulse: Pulse) -> bool:
    path = portable(entry.path)
    place = inside(folder, path)
    with explained("read", path):
        if not place.is_file() or place.stat().st_size != entry.size:
            return False
    return describe_file(folder, path, pulse).digest == entry.digest


def read_chunk(folder: Path, entry: Entry, offset: int) -> memoryview:
    # Opened each time: on Windows, an open file could not be replaced by the code that writes it.
    with explained("read", entry.path), open(inside(folder, entry.path), "rb") as file:
        return chunk_at(file, offset, entry.size)


class Inbox:
    """Takes files' chunks in order, one file after another."""

    def __init__(self, folder: Path, always_flush: bool = False) -> None:
        self._folder, self._always_flush = folder, always_flush
        self._file: BinaryIO | None = None
        self._syncing: Future[None] | None = None

    def write(self, entry: Entry, offset: int, data: memoryview) -> None:
        try:
            with explained("write", entry.path):
                if offset == 0:
                    self._begin(entry)
                if self._file is None:
                    raise NbdistError(f"The transfer of {entry.path} was cut short: run it again.")
                self._file.write(data)
                self._digest.update(data)
                if offset + CHUNK_BYTES >= entry.size:
                    self._finish(entry, self._file)
                elif offset and offset % _SYNC_BYTES == 0:  # Or the link would idle at the end.
                    self._await_sync()
                    self._syncing = _syncer.submit(os.fsync, self._file.fileno())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Discard the file that is half here, if there is one."""
        if self._file:
            file, self._file = self._file, None
            with contextlib.suppress(OSError), file:
                self._await_sync()
            with contextlib.suppress(OSError):
                self._partial.unlink()

    def _await_sync(self) -> None:
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()

    def _begin(self, entry: Entry) -> None:
        self.close()
        self._target = inside(self._folder, portable(entry.path))
        if self._target.is_dir():
            raise NbdistError(f"{entry.path} is a folder in {self._folder}: rename one of the two.")
        self._target.parent.mkdir(parents=True, exist_ok=True)
        # Always the same name, so the next attempt clears up after a process that was killed.
        tag = hashlib.sha256(os.fsencode(self._target.name)).hexdigest()[:12]
        self._partial = self._target.with_name(f".{tag}{PARTIAL_SUFFIX}")
        self._partial.unlink(missing_ok=True)
        self._file = self._partial.open("xb")
        self._digest = hashlib.sha256()

    def _finish(self, entry: Entry, file: BinaryIO) -> None:
        facts = os.fstat(file.fileno())
        still_ours = os.path.samestat(facts, self._partial.stat())
        if self._digest.digest() != entry.digest or not still_ours:
            raise NbdistError(
                f"{entry.path} changed while it was being copied, so the old copy was kept: "
                "try again once it is written."
            )
        if self._always_flush or entry.size > CHUNK_BYTES:  # Too slow for each of many small files.
            file.flush()
            self._await_sync()
            os.fsync(file.fileno())
        file.close()
        if entry.executable:
            self._partial.chmod(facts.st_mode | (facts.st_mode & 0o444) >> 2)
        replace(self._partial, self._target)
        self._file = None
