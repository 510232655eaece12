"""Checkpoints that wait on a worker's disk. Its ranks put them in, and its agent takes them out.

Each is an ordinary file, beside a ticket that names it. The ticket is written last, so a checkpoint
without one is not whole.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from nbdist.transfer.files import replace

FOLDER = ".nbdist-outbox"

_VERSION = 1
_ORPHAN_SECONDS = 3600  # A file without a ticket, untouched for so long, has lost its writer.


class Ticket(msgspec.Struct):
    version: int
    name: str
    saved: float


class Outbox:
    def __init__(self, working_folder: Path) -> None:
        self._folder = working_folder / FOLDER

    def put(self, name: str, write: Callable[[BinaryIO], object]) -> None:
        """Takes the place of those of this name that are still waiting."""
        self._folder.mkdir(exist_ok=True)
        if not (ignore := self._folder / ".gitignore").exists():
            ignore.write_text("*\n")
        file = self._folder / f"{secrets.token_hex(8)}.pt"
        draft = file.with_suffix(".draft")
        try:
            with file.open("xb") as stream:
                write(stream)
            older = [other for other, ticket in self.waiting().items() if ticket.name == name]
            draft.write_bytes(msgspec.json.encode(Ticket(_VERSION, name, time.time())))
            replace(draft, file.with_suffix(".json"))
        except BaseException:
            self.remove(file)
            raise
        for other in older:
            self.remove(other)

    def waiting(self) -> dict[Path, Ticket]:
        """Oldest first."""
        found = []
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                ticket = msgspec.json.decode(path.read_bytes(), type=Ticket)
                if ticket.version == _VERSION:
                    found.append((path.with_suffix(".pt"), ticket))
        return dict(sorted(found, key=lambda pair: pair[1].saved))

    def remove(self, file: Path) -> None:
        for suffix in (".json", ".draft", ".pt"):
            # Windows keeps a file that the agent is sending; the agent removes it afterwards.
            with contextlib.suppress(OSError):
                file.with_suffix(suffix).unlink()

    def remove_if_replaced(self, file: Path) -> None:
        if not file.with_suffix(".json").exists():
            self.remove(file)

    def sweep(self) -> None:
        for file in self._folder.glob("*.pt"):
            with contextlib.suppress(OSError):
                if time.time() - os.path.getmtime(file) > _ORPHAN_SECONDS:
                    self.remove_if_replaced(file)
