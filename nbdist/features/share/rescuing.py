"""Saving the files that another machine's rename would have moved, had it received them.

On one disk they would be safe under the new name. Here they keep the old one, which the program may
write again or remove. So they are copied aside when the news of the rename comes, and a copy enters
the share if its original is destroyed before the ranks are next in step.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from nbdist.disk.copying import PARTIAL_SUFFIX, explained, hash_stream
from nbdist.disk.walking import is_clutter
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.deleting import time_lag
from nbdist.features.share.describing import last_modified
from nbdist.features.share.file_events import FileEvents
from nbdist.features.share.ledger import Stamp
from nbdist.features.share.open_files import OpenFiles, without_length_limit
from nbdist.features.share.scanning import stamp_at
from nbdist.machine.whole_files import replace


@dataclass
class _Stranded:
    """A file that was under the old name when the news came."""

    path: str
    rename: m.Renamed
    stamp: Stamp | None  # As it was then. None once the rank's code was seen to destroy it.
    copy: Path | None  # None if the renamer had it as it was.
    heard: int = field(default_factory=time.time_ns)


class Rescuer:
    """One for each share of a rank. For any thread."""

    def __init__(self, site: m.Site) -> None:
        self._site, self._events = site, FileEvents(site.ledger)
        self._folder, self._open_files = without_length_limit(Path(site.folder)), OpenFiles()
        self._lock = threading.RLock()
        self._in_step = time.time_ns()
        self._stranded: dict[tuple[str, str, str], _Stranded] = {}
        self._aside: tempfile.TemporaryDirectory[str] | None = None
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
                        is_new = is_placed or self._has_changed(stamp)
                        copy = self._copy_aside(path, rename) if is_new else None
                        key = path, rename.source, rename.target
                        self._stranded[key] = _Stranded(path, rename, stamp, copy)
                except FileNotFoundError:  # It went at the same time as the rename.
                    pass
                except OSError as error:
                    self._notes.append(
                        f"{self._describe(path, rename)} It could not be copied aside "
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
            for it in [it for it in self._stranded.values() if _is_at(it.path, name)]:
                place, stamp = self._folder / it.path, stamp_at(self._folder, it.path)
                is_live = stamp and it.stamp and not self._was_also_here(it.rename)
                if is_live and (stamp != it.stamp or self._open_files.is_open(place)):
                    with contextlib.suppress(FileExistsError):
                        os.link(place, self._folder / (saved := self._name_for(it.path, place)))
                        self._tell(it, saved)
                    if in_place:
                        place.unlink()  # The handles stay with the old file.
                it.stamp = None  # What has that name from now on was never renamed.

    def settle(self, after_sync: bool) -> list[str]:
        """Returns notes for the user. What a sync has replaced or deleted needs no saving."""
        with self._lock:
            for it in self._stranded.values():
                if it.copy and not (self._was_also_here(it.rename) or self._is_intact(it)):
                    if not (after_sync and it.stamp):
                        with explained("save a copy of", it.path):
                            self._bring_in(it, it.copy)
                    it.copy = None
            notes, self._notes = self._notes, []
            return notes

    def note_in_step(self, since: int) -> None:
        """The share's own rule now knows of the renames from before that time."""
        with self._lock:
            self._in_step = time.time_ns()
            self._stranded = {key: it for key, it in self._stranded.items() if it.heard > since}
            if self._aside and not self._stranded:
                self._aside.cleanup()
                self._aside = None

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
        """As when every machine writes a draft, and gives it the same final name."""
        return bool(self._events.time_of("moved", f"{rename.source}*{rename.target}"))

    def _copy_aside(self, path: str, rename: m.Renamed) -> Path:
        self._aside = self._aside or tempfile.TemporaryDirectory(
            dir=Path(self._site.ledger).parent, ignore_cleanup_errors=True
        )
        copy = Path(self._aside.name, hashlib.sha256(ascii((path, rename)).encode()).hexdigest())
        with self._open_files.read(self._folder / path) as source, open(copy, "wb") as target:
            shutil.copyfileobj(source, target)
        return copy

    def _is_intact(self, stranded: _Stranded) -> bool:
        assert stranded.copy
        size = stranded.copy.stat().st_size
        try:
            return self._digest(self._folder / stranded.path, size) == self._digest(stranded.copy)
        except OSError:
            return not size

    def _digest(self, place: Path, size: int | None = None) -> bytes:
        with self._open_files.read(place) as file:
            return hash_stream(file, place.stat().st_size if size is None else size, lambda: None)

    def _name_for(self, path: str, content: Path) -> str:
        """At the top of the share, since any folder on the way may be removed."""
        return rule.name_aside(rule.Version(path.replace("/", "-"), {}, self._digest(content)))

    def _bring_in(self, stranded: _Stranded, copy: Path) -> None:
        saved = self._name_for(stranded.path, copy)
        if not (self._folder / saved).exists():  # Another rank of this machine may be quicker.
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f".{os.getpid()}{PARTIAL_SUFFIX}"
            shutil.move(copy, draft)
            replace(draft, self._folder / saved)
            self._tell(stranded, saved)

    def _tell(self, stranded: _Stranded, saved: str) -> None:
        self._notes.append(
            f"{self._describe(stranded.path, stranded.rename)} That file was then replaced or "
            f"removed here, so it is kept as {self._site.shown(saved)}."
        )

    def _describe(self, path: str, rename: m.Renamed) -> str:
        shown = self._site.shown
        return (
            f"{shown(rename.source)} was renamed on a machine that lacked the latest {shown(path)}."
        )


def _is_at(path: str, name: str) -> bool:
    path, name = rule.key_of(path), rule.key_of(name)
    return path == name or (name.endswith("/") and path.startswith(name))
