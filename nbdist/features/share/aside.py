"""Copies of the files that a rename on another machine missed, each beside a ticket.

They wait on the disk for any process of this machine, since the rank that made them may crash.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from nbdist.disk.copying import PARTIAL_SUFFIX, explained, hash_stream
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.file_events import FileEvents
from nbdist.features.share.open_files import OpenFiles, without_length_limit
from nbdist.machine.whole_files import replace, write_whole


class _Ticket(NamedTuple):
    version: int
    path: str
    digest: str
    size: int
    source: str  # The rename's, as is the target.
    target: str
    heard: int  # In nanoseconds.


class AsideCopies:
    def __init__(self, site: m.Site, events: FileEvents, open_files: OpenFiles) -> None:
        self.folder = Path(site.ledger).with_suffix(".aside")
        self._site, self._events, self._open_files = site, events, open_files
        self._shared = without_length_limit(Path(site.folder))

    def add(self, path: str, rename: m.Renamed) -> None:
        self.folder.mkdir(exist_ok=True)
        heard, draft = time.time_ns(), _draft_in(self.folder)
        try:
            # While it is open, no sync replaces it. So `forget` cannot come too early.
            with self._open_files.read(self._shared / path) as source:
                with open(draft, "w+b") as copy:
                    shutil.copyfileobj(source, copy)
                    digest = hash_stream(copy, size := copy.tell())
                replace(draft, place := self._place_of(path, digest))
                ticket = _Ticket(1, path, digest.hex(), size, rename.source, rename.target, heard)
                text = json.dumps(ticket).encode()
                write_whole(place.with_suffix(".json"), draft, lambda it: it.write(text))
        finally:
            draft.unlink(missing_ok=True)

    def forget(self, version: rule.Version) -> None:
        """A version that a sync replaces or deletes needs no saving."""
        _remove(self._place_of(version.path, version.digest or b""))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def settle(self, in_step: int = 0) -> list[str]:
        """A copy enters the share if its original is destroyed. Returns notes for the user.

        The other copies go, if the ranks have been in step since they were made.
        """
        notes = []
        for place, ticket in self._tickets():
            if self._events.has_moved(ticket.source, ticket.target):
                _remove(place)
            elif not self._is_intact(ticket):
                with explained("save a copy of", ticket.path):
                    notes += self._bring_in(place, ticket)
                _remove(place)
            elif ticket.heard <= in_step:
                _remove(place)
        return notes

    def _place_of(self, path: str, digest: bytes) -> Path:
        return self.folder / hashlib.sha256(os.fsencode(rule.key_of(path)) + digest).hexdigest()

    def _tickets(self) -> list[tuple[Path, _Ticket]]:
        found = []
        for file in self.folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if (ticket := _Ticket(*json.loads(file.read_bytes()))).version == 1:
                    found.append((file.with_suffix(""), ticket))
        return found

    def _is_intact(self, ticket: _Ticket) -> bool:
        try:
            with self._open_files.read(self._shared / ticket.path) as file:
                return hash_stream(file, ticket.size).hex() == ticket.digest
        except OSError:
            return not ticket.size

    def _bring_in(self, place: Path, ticket: _Ticket) -> list[str]:
        """Nothing is said if another process of this machine was quicker."""
        saved = name_at_top(ticket.path, bytes.fromhex(ticket.digest))
        if (self._shared / saved).exists():
            return []
        self._shared.mkdir(parents=True, exist_ok=True)
        draft = _draft_in(self._shared)
        try:
            shutil.copyfile(place, draft)
            replace(draft, self._shared / saved)
        except FileNotFoundError:
            if place.exists():
                raise
            return []
        finally:
            draft.unlink(missing_ok=True)
        return [kept_as(self._site, ticket.path, ticket.source, saved)]


def name_at_top(path: str, digest: bytes) -> str:
    """Any folder on the way to the file may be removed."""
    return rule.name_aside(rule.Version(path.replace("/", "-"), {}, digest))


def missed(site: m.Site, path: str, renamed: str) -> str:
    shown = site.shown
    return f"{shown(renamed)} was renamed on a machine that lacked the latest {shown(path)}."


def kept_as(site: m.Site, path: str, renamed: str, saved: str) -> str:
    return (
        f"{missed(site, path, renamed)} That file was then replaced or removed here, so it is "
        f"kept as {site.shown(saved)}."
    )


def _draft_in(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}"


def _remove(place: Path) -> None:
    for file in place.with_suffix(".json"), place:
        with contextlib.suppress(OSError):  # On Windows, the last process to read it removes it.
            file.unlink()
