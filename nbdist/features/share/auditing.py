"""Recording what a rank's code does in its shared folders, from Python's audit events."""

import contextlib
import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share.file_events import FileEvents, Kind

_Found = tuple[FileEvents, str]  # A share's events, and a path in it.


class Auditor:
    """Pass `hear` to `sys.addaudithook`."""

    def __init__(self, working_folder: Path) -> None:
        self._working_folder = working_folder
        self._folders: list[tuple[str, FileEvents]] = []
        self._read: set[_Found] = set()
        self._mappable: deque[tuple[str, _Found]] = deque(maxlen=64)
        self._thread = threading.local()
        self._listeners: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            "shutil.rmtree": self._on_rmtree,
            "mmap.__new__": self._on_mmap,
        }

    def begin_cell(self, sites: Iterable[m.Site], cell: str) -> None:
        folders = []
        for site in sites:
            events = FileEvents(site.ledger)
            with contextlib.suppress(NbdistError):  # The next scan reports it.
                events.add("cell", cell)
                events.clear("moved", time.time_ns())
            # The second spelling may lead through a link.
            for folder in {site.folder, os.path.abspath(self._working_folder / site.name)}:
                folders.append((os.path.normcase(os.path.join(folder, "")), events))
        self._folders, self._read = sorted(folders, key=lambda it: -len(it[0])), set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While the share itself is at work on this thread."""
        self._thread.paused = True
        try:
            yield
        finally:
            self._thread.paused = False

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "paused", False)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._listeners and self._folders and not self.is_paused:
            with contextlib.suppress(Exception):  # It would be raised in the user's own call.
                self._listeners[event](*arguments)

    def _find(self, path: Any) -> _Found | None:
        if not isinstance(path, int):
            whole = os.path.abspath(os.fsdecode(path))
            for folder, events in self._folders:
                if os.path.normcase(whole).startswith(folder):
                    return events, whole[len(folder) :].replace(os.sep, "/")
        return None

    def _add(self, kind: Kind, path: Any, ending: str = "") -> None:
        if (found := self._find(path)) and found[1] and "__pycache__" not in found[1]:
            found[0].add(kind, found[1] + ending)

    def _on_open(self, path: Any, _: object, flags: int) -> None:
        if not (found := self._find(path)):
            return
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._read.add(found)
            return
        afresh = flags & (os.O_TRUNC | os.O_EXCL) and found not in self._read
        self._add("written" if afresh else "updated", path)
        if flags & os.O_RDWR:
            self._mappable.append((os.path.abspath(path), found))

    def _on_mkdir(self, path: Any, *_: object) -> None:
        self._add("made", path, "/")

    def _on_rename(self, source: Any, target: Any, *_: object) -> None:
        ending = "/" if os.path.isdir(source) else ""
        old, new = self._find(source), self._find(target)
        self._add("moved", source, f"{ending}*{new[1] if old and new and old[0] is new[0] else ''}")
        if ending:
            self._add("renamed", source, "/")
            self._add("placed", target, "/")
        else:
            self._add("placed", target)
            self._add("updated" if new in self._read else "written", target)

    def _on_rmtree(self, path: Any, folder_descriptor: int | None = None) -> None:
        if folder_descriptor is None and not os.path.islink(path):
            # shutil.move ends in this when it copies to another drive.
            is_move = sys._getframe(3).f_code.co_name == "move"
            self._add("renamed" if is_move else "removed", path, "/")
            if is_move:
                self._add("moved", path, "/*")

    def _on_mmap(self, descriptor: int, _: int, access: int, *__: object) -> None:
        if descriptor != -1 and access not in (mmap.ACCESS_READ, mmap.ACCESS_COPY):
            facts = os.fstat(descriptor)
            for place, (events, path) in reversed(list(self._mappable)):
                if os.path.exists(place) and os.path.samestat(facts, os.stat(place)):
                    events.add("mapped", path)
                    return
