"""Knowing that a folder is as its last scan found it, without another scan.

Linux queues an event before the call that caused it returns. Windows and macOS report a write some
time later, so a barrier cannot rely on them. The watcher libraries are late too: they pass events
through a thread.
"""

import ctypes
import os
import struct
import sys
import weakref
from pathlib import Path

from nbdist.features.share.ledger import Stamp
from nbdist.features.share.open_files import is_on_local_linux_disk, open_among

_OPEN, _IGNORED = 0x20, 0x8000
_CHANGES = 0xFC6  # Modify, attrib, create, delete and move, of a child or of itself.
_EVENT = struct.Struct("iIII")  # The watch, the mask, a cookie, and the length of the name.
_MANY_OPENED = 200
_PART_OF_LIMIT = 8  # The user's editor needs watches too.


class Watcher:
    """Each file has its own watch, which also sees a write through a hard link elsewhere."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor = -1
        self._paths: dict[int, str] = {}  # By watch.
        self._opened: set[str] = set()  # A write through mapped memory sends no event.
        self._root = 0, 0
        self._has_failed = False

    def watch(self, path: str) -> None:
        """A folder before it is listed, and a file whenever it has a new stamp."""
        if self._has_failed:
            return
        if not path:
            self._root = 0, 0  # If it is gone, the next folder of that name may get its inode.
        try:
            self._add(path)
        except OSError as error:
            # Of a path that has gone, its folder's watch tells.
            self._has_failed = not isinstance(error, FileNotFoundError)
            if self._has_failed and self._descriptor >= 0:
                self._close()

    def _add(self, path: str) -> None:
        facts = os.stat(place := os.path.join(self._folder, path))
        if not is_on_local_linux_disk(facts):
            raise OSError
        if self._descriptor < 0:
            self._start()
        is_file = path[-1:] not in ("", "/")
        mask = _CHANGES | _OPEN * is_file
        watch = self._libc.inotify_add_watch(self._descriptor, os.fsencode(place), mask)
        if watch < 0 or len(self._paths) > self._limit:
            raise OSError(ctypes.get_errno() if watch < 0 else 0, place)
        self._paths[watch] = path
        if is_file:
            self._opened.add(path)
        elif not path:
            self._root = facts.st_dev, facts.st_ino

    def _start(self) -> None:
        assert sys.platform == "linux"
        self._libc = ctypes.CDLL(None, use_errno=True)
        with open("/proc/sys/fs/inotify/max_user_watches", "rb") as limit:
            self._limit = int(limit.read()) // _PART_OF_LIMIT
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError
        self._close = weakref.finalize(self, os.close, self._descriptor)

    def confirms(self, stamps: dict[str, Stamp]) -> bool:
        """Whether the last scan's stamps surely still hold. If not, the caller must scan."""
        if self._has_failed or self._descriptor < 0 or self._read_events():
            return False
        opened, self._opened = self._opened, self._opened & stamps.keys()
        if len(self._opened) > _MANY_OPENED:
            self._opened = open_among(self._folder, self._opened)
        try:
            root = os.stat(self._folder)  # A folder above it may have moved.
            for path in opened:
                facts = os.stat(os.path.join(self._folder, path))
                if (facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns) != stamps[path][:3]:
                    return False
        except (OSError, KeyError):
            return False
        return (root.st_dev, root.st_ino) == self._root

    def _read_events(self) -> bool:
        """Whether any tells of a change. An overflow of the queue counts as one."""
        has_changed = False
        while True:
            try:
                events, offset = os.read(self._descriptor, 2**16), 0
            except BlockingIOError:
                return has_changed
            while offset < len(events):
                watch, mask, _, length = _EVENT.unpack_from(events, offset)
                offset += _EVENT.size + length
                has_changed |= mask != _OPEN
                if mask == _OPEN:
                    self._opened.add(self._paths[watch])
                elif mask & _IGNORED:
                    self._paths.pop(watch, None)
                elif watch < 0:  # The lost events may have been of any file.
                    self._opened.update(it for it in self._paths.values() if it[-1:] not in "/")
