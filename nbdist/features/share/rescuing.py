"""Saving the files that another machine's rename would have moved, had it received them.

On one disk they would be safe under the new name. Here they keep the old one, which the program may
write again or remove. So they are copied aside when the news of the rename comes, and a copy enters
the share if its original is destroyed before the ranks are next in step.
"""

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from nbdist.disk.copying import hash_stream
from nbdist.disk.walking import is_clutter
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.aside import AsideCopies, kept_as, missed, name_at_top
from nbdist.features.share.deleting import time_lag
from nbdist.features.share.describing import last_modified
from nbdist.features.share.file_events import FileEvents
from nbdist.features.share.ledger import Stamp
from nbdist.features.share.open_files import OpenFiles, without_length_limit
from nbdist.features.share.scanning import stamp_at


@dataclass
class _Stranded:
    """A file that was under the old name when the news came."""

    path: str
    rename: m.Renamed
    stamp: Stamp  # As it was then.
    heard: int = field(default_factory=time.time_ns)


class Rescuer:
    """One for each share of a rank. For any thread."""

    def __init__(self, site: m.Site) -> None:
        self._site, self._events = site, FileEvents(site.ledger)
        self._folder, self._open_files = without_length_limit(Path(site.folder)), OpenFiles()
        self._lock = threading.RLock()
        self._in_step = time.time_ns()
        self._stranded: dict[tuple[str, str, str], _Stranded] = {}
        self.aside = AsideCopies(site, self._events, self._open_files)
        self._notes: list[str] = []

    def on_rename_elsewhere(self, rename: m.Renamed) -> None:
        with self._lock:
            if not (paths := self._files_at(rename.source)) or self._was_also_here(rename):
                return
            placed = {it.path for it in self._events.all("placed") if it.time > self._in_step}
            for path in paths:
                try:
                    if stamp := stamp_at(self._folder, path):
                        is_placed = not placed.isdisjoint([path, *rule.folders_above(path)])
                        if is_placed or self._has_changed(stamp):
                            self.aside.add(path, rename)
                        key = path, rename.source, rename.target
                        self._stranded[key] = _Stranded(path, rename, stamp)
                except FileNotFoundError:  # It went at the same time as the rename.
                    pass
                except OSError as error:
                    self._notes.append(
                        f"{missed(self._site, path, rename.source)} It could not be copied aside "
                        f"({error.strerror}). Put dist.barrier() before the rename."
                    )

    def before_destroying(self, name: str, in_place: bool = False) -> None:
        """What is written through a handle after the rename would have moved with it too.

        `name` is a file's, or a folder's with its slash. `in_place`: it is about to be emptied.
        """
        if not self._stranded:
            return
        with self._lock:
            self._open_files.forget()
            for key in [key for key, it in self._stranded.items() if _is_at(it.path, name)]:
                it = self._stranded.pop(key)  # What has that name from now on was never renamed.
                place, stamp = self._folder / it.path, stamp_at(self._folder, it.path)
                is_live = stamp and not self._was_also_here(it.rename)
                if is_live and (stamp != it.stamp or self._open_files.is_open(place)):
                    with self._open_files.read(place) as file:
                        saved = name_at_top(it.path, hash_stream(file, place.stat().st_size))
                    with contextlib.suppress(FileExistsError):
                        os.link(place, self._folder / saved)
                        self._notes.append(kept_as(self._site, it.path, it.rename.source, saved))
                    if in_place:
                        place.unlink()  # The handles stay with the old file.

    def settle(self, in_step: int = 0) -> list[str]:
        """Returns notes for the user. The share's rule knows of the renames before `in_step`."""
        with self._lock:
            self._notes += self.aside.settle(in_step)
            if in_step:
                self._in_step = time.time_ns()
                self._stranded = {k: it for k, it in self._stranded.items() if it.heard > in_step}
            notes, self._notes = self._notes, []
            return notes

    def _files_at(self, name: str) -> list[str]:
        if not name.endswith("/"):
            return [name] if (self._folder / name).is_file() else []
        places = (it for it in (self._folder / name).rglob("*") if it.is_file())
        paths = (it.relative_to(self._folder) for it in places)
        return [it.as_posix() for it in paths if not any(map(is_clutter, it.parts))]

    def _has_changed(self, stamp: Stamp) -> bool:
        """A file that the last sync brought has an earlier time, that of its writer."""
        modified = last_modified(stamp)
        return max(modified + time_lag(modified), stamp[2]) > self._in_step

    def _was_also_here(self, rename: m.Renamed) -> bool:
        return self._events.has_moved(rename.source, rename.target)


def _is_at(path: str, name: str) -> bool:
    path, name = rule.key_of(path), rule.key_of(name)
    return path == name or (name.endswith("/") and path.startswith(name))
