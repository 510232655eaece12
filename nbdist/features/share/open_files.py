"""Finding which files programs have open, and reading a file without hindering them."""

import contextlib
import ctypes
import functools
import io
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import psutil

from nbdist.features.share.rule import key_of

T = TypeVar("T")

_FRESH_SECONDS = 0.05
_LOCAL_DISKS = "ext4", "xfs", "btrfs", "f2fs", "tmpfs"


def is_on_local_linux_disk(facts: os.stat_result) -> bool:
    """There, the kernel knows of every open file and every change."""
    return sys.platform == "linux" and facts.st_dev in _local_devices()


@functools.cache
def _local_devices() -> set[int]:
    mounts = {it.mountpoint: it.fstype for it in psutil.disk_partitions(all=True)}
    local = (it for it, kind in mounts.items() if kind in _LOCAL_DISKS and os.path.exists(it))
    return {os.stat(it).st_dev for it in local}


def open_among(folder: Path, paths: set[str]) -> set[str]:
    found = _opened() | _mapped()
    return {it for it in paths if key_of(os.path.join(folder, it)) in found}


def without_length_limit(folder: Path) -> Path:
    """Windows takes a path of over 260 characters only in this form."""
    text = str(folder)
    if sys.platform != "win32" or text.startswith("\\\\?\\"):
        return folder
    return Path("\\\\?\\" + ("UNC" + text[1:] if text.startswith("\\\\") else text))


class OpenFiles:
    """Looking through all processes is slow, so one look serves the files of a moment."""

    def __init__(self) -> None:
        self._looks: dict[object, tuple[float, Any]] = {}

    def forget(self) -> None:
        self._looks.clear()

    def is_open(self, file: Path) -> bool:
        if sys.platform == "win32":
            try:
                _open_on_windows(file, sharing=0).close()
            except OSError as error:
                return error.winerror == _SHARING_VIOLATION
            return False
        if self._is_surely_closed(file):
            return False
        return key_of(str(file)) in self._look(_opened) or self.is_mapped(file)

    def is_mapped(self, file: Path) -> bool:
        """Whether a program may write to it through memory, which leaves its time as it was."""
        if sys.platform == "win32":  # Asking would lock it. A rank tells of what it maps.
            return False
        find = _mapped if sys.platform == "linux" else _opened
        return not self._is_surely_closed(file) and key_of(str(file)) in self._look(find)

    def _is_surely_closed(self, file: Path) -> bool:
        """Linux grants a lease only on a file that nobody else has open or mapped."""
        if sys.platform != "linux":
            return False
        with contextlib.suppress(OSError):
            facts, own = os.stat(file), self._look(_own_descriptors)
            if is_on_local_linux_disk(facts) and (facts.st_dev, facts.st_ino) not in own:
                with open(file, "rb", 0) as probe:
                    # If a program opens it just now, the usual signal would end this process.
                    fcntl.fcntl(probe, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(probe, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                    fcntl.fcntl(probe, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                return True
        return False

    def read(self, file: Path) -> BinaryIO:
        if sys.platform == "win32":
            return _open_on_windows(file, sharing=_SHARE_READ_WRITE_DELETE)
        # Closing any descriptor of a file drops this process's locks on it, such as SQLite's.
        facts = os.stat(file)
        descriptor = self._look(_own_descriptors).get((facts.st_dev, facts.st_ino))
        if descriptor is None:
            return open(file, "rb")
        return io.BufferedReader(_Borrowed(descriptor, facts, file))

    def _look(self, find: Callable[[], T]) -> T:
        until, found = self._looks.get(find, (0.0, None))
        if (start := time.monotonic()) > until:
            found = find()
            took = time.monotonic() - start
            self._looks[find] = start + took + max(_FRESH_SECONDS, took), found
        return found


def _opened() -> set[str]:
    found: set[str] = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            found.update(key_of(it.path) for it in psutil.Process(pid).open_files())
    return found


def _mapped() -> set[str]:
    """psutil's `memory_maps` also counts each mapping's pages, which takes far longer."""
    found: set[str] = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            shared = (it.split(maxsplit=5)[-1] for it in lines if b" rw-s " in it)
            found.update(key_of(os.fsdecode(it)) for it in shared)
    return found


if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    _SHARING_VIOLATION, _SHARE_READ_WRITE_DELETE = 32, 7
    _GENERIC_READ, _OPEN_EXISTING = 0x80000000, 3
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = wintypes.HANDLE

    def _open_on_windows(file: Path, sharing: int) -> BinaryIO:
        """Python's own `open` keeps everyone from renaming or deleting the file."""
        access = wintypes.DWORD(_GENERIC_READ)
        handle = _create_file(str(file), access, sharing, None, _OPEN_EXISTING, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb")

else:
    import fcntl

    def _own_descriptors() -> dict[tuple[int, int], int | None]:
        """By device and inode. None if the file is open only for writing."""
        found: dict[tuple[int, int], int | None] = {}
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                facts = os.fstat(descriptor)
                found.setdefault(key := (facts.st_dev, facts.st_ino))
                if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
                    found[key] = descriptor
        return found

    class _Borrowed(io.RawIOBase):
        """Reads through the user's descriptor, and neither moves nor closes it."""

        def __init__(self, descriptor: int, facts: os.stat_result, file: Path) -> None:
            self._descriptor, self._facts, self._file, self._offset = descriptor, facts, file, 0

        def readable(self) -> bool:
            return True

        def seekable(self) -> bool:
            return True

        def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
            self._offset = offset + (0, self._offset, self._facts.st_size)[whence]
            return self._offset

        def readinto(self, buffer: Any) -> int:
            data = self._read(len(buffer))
            buffer[: len(data)] = data
            self._offset += len(data)
            return len(data)

        def _read(self, size: int) -> bytes:
            with contextlib.suppress(OSError):
                data = os.pread(self._descriptor, size, self._offset)
                if os.path.samestat(os.fstat(self._descriptor), self._facts):
                    return data
            with open(self._file, "rb") as file:  # The user has closed it meanwhile.
                return os.pread(file.fileno(), size, self._offset)
