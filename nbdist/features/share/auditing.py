"""Recording what a rank's code does in its shared folders, from Python's audit events."""

import contextlib
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share.file_events import FileEvents, Kind
from nbdist.features.share.rescuing import Rescuer


@dataclass(eq=False)
class _Watched:
    name: str  # The share's.
    events: FileEvents
    rescuer: Rescuer


_Found = tuple[_Watched, str]  # With a path in it.


class Auditor:
    """Pass `hear` to `sys.addaudithook`. `tell` takes news to the ranks of other machines."""

    def __init__(self, working_folder: Path, tell: Callable[[m.Renamed], object]) -> None:
        self._working_folder, self._tell = working_folder, tell
        self._shares: dict[m.Site, _Watched] = {}
        self._folders: list[tuple[str, _Watched]] = []
        self._read: set[_Found] = set()
        self._mappable: deque[tuple[str, _Found]] = deque(maxlen=64)
        self._thread = threading.local()
        self._listeners: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.mkdir": self._on_mkdir,
            "os.remove": self._on_remove,
            "os.rename": self._on_rename,
            "shutil.rmtree": self._on_rmtree,
            "mmap.__new__": self._on_mmap,
        }

    def watch(self, sites: Iterable[m.Site]) -> None:
        known = self._shares
        self._shares = {
            it: known.get(it) or _Watched(it.name, FileEvents(it.ledger), Rescuer(it))
            for it in sites
        }
        for site, share in known.items():
            if all(site.ledger != it.ledger for it in self._shares):
                share.rescuer.aside.clear()
        folders = [
            (os.path.normcase(os.path.join(folder, "")), share)
            for site, share in self._shares.items()
            # The second spelling may lead through a link.
            for folder in {site.folder, os.path.abspath(self._working_folder / site.name)}
        ]
        self._folders = sorted(folders, key=lambda it: -len(it[0]))

    def begin_cell(self, cell: str) -> None:
        self._read = set()
        for share in self._shares.values():
            with contextlib.suppress(NbdistError):  # The next scan reports it.
                share.events.add("cell", cell)

    def on_rename_elsewhere(self, rename: m.Renamed) -> None:
        with self.paused(), contextlib.suppress(NbdistError, OSError):
            for share in self._shares.values():
                if share.name == rename.share:
                    share.rescuer.on_rename_elsewhere(rename)

    def settle(self, in_step: int = 0) -> list[str]:
        """Call before and after a sync, and at a cell's end. Returns notes for the user.

        All ranks have the files and the renames from before `in_step`.
        """
        notes = []
        with self.paused():
            for share in self._shares.values():
                notes += share.rescuer.settle(in_step)
                if in_step:
                    with contextlib.suppress(NbdistError):
                        share.events.clear("moved", in_step)
        return notes

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While the share itself is at work on this thread."""
        was_paused, self._thread.paused = self.is_paused, True
        try:
            yield
        finally:
            self._thread.paused = was_paused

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
            for folder, share in self._folders:
                if os.path.normcase(whole).startswith(folder):
                    return share, whole[len(folder) :].replace(os.sep, "/")
        return None

    def _add(self, kind: Kind, path: Any, ending: str = "") -> None:
        if (found := self._find(path)) and found[1] and "__pycache__" not in found[1]:
            found[0].events.add(kind, found[1] + ending)

    def _before_destroying(self, path: Any, ending: str = "", in_place: bool = False) -> None:
        if found := self._find(path):
            with self.paused(), contextlib.suppress(OSError):
                found[0].rescuer.before_destroying(found[1] + ending, in_place)

    def _on_open(self, path: Any, _: object, flags: int) -> None:
        if not (found := self._find(path)):
            return
        if not flags & (os.O_WRONLY | os.O_RDWR):
            self._read.add(found)
            return
        if flags & os.O_TRUNC:
            self._before_destroying(path, in_place=True)
        afresh = flags & (os.O_TRUNC | os.O_EXCL) and found not in self._read
        self._add("written" if afresh else "updated", path)
        if flags & os.O_RDWR:
            self._mappable.append((os.path.abspath(path), found))

    def _on_mkdir(self, path: Any, *_: object) -> None:
        self._add("made", path, "/")

    def _on_remove(self, path: Any, folder_descriptor: int | None = None) -> None:
        if folder_descriptor in (None, -1):
            self._before_destroying(path)

    def _on_rename(self, source: Any, target: Any, *_: object) -> None:
        ending = "/" if os.path.isdir(source) else ""
        old, new = self._find(source), self._find(target)
        new_name = new[1] if old and new and old[0] is new[0] else ""
        self._before_destroying(target)
        self._note_move(source, ending, new_name)
        if ending:
            self._add("renamed", source, "/")
            self._add("placed", target, "/")
        else:
            self._add("placed", target)
            self._add("updated" if new in self._read else "written", target)

    def _note_move(self, source: Any, ending: str, new_name: str) -> None:
        self._add("moved", source, f"{ending}*{new_name}")
        if (old := self._find(source)) and old[1] and "__pycache__" not in old[1]:
            with contextlib.suppress(NbdistError):  # A forked child cannot reach the other ranks.
                self._tell(m.Renamed(old[0].name, old[1] + ending, new_name))

    def _on_rmtree(self, path: Any, folder_descriptor: int | None = None) -> None:
        if folder_descriptor is None and not os.path.islink(path):
            # shutil.move ends in this when it copies to another drive.
            is_move = sys._getframe(3).f_code.co_name == "move"
            self._before_destroying(path, "/")
            self._add("renamed" if is_move else "removed", path, "/")
            if is_move:
                self._note_move(path, "/", "")

    def _on_mmap(self, descriptor: int, _: int, access: int, *__: object) -> None:
        if descriptor != -1 and access not in (mmap.ACCESS_READ, mmap.ACCESS_COPY):
            facts = os.fstat(descriptor)
            for place, (share, path) in reversed(list(self._mappable)):
                if os.path.exists(place) and os.path.samestat(facts, os.stat(place)):
                    share.events.add("mapped", path)
                    return
