"""Checkpoints that wait on a worker's disk. Its ranks put them in, and its agent takes them out.

Each is an ordinary file, beside a ticket that names it. The ticket is a draft until the checkpoint
is whole. Agents of several notebooks may work in one folder, so a ticket also says which notebook
it is for.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Self

import msgspec
import psutil

from nbdist.disk.paths import OUTBOX_FOLDER, is_code_or_settings, portable
from nbdist.errors import NbdistError
from nbdist.machine.whole_files import write_whole

_VERSION = 2
_VARIABLE = "NBDIST_OUTBOX"
_ORPHAN_SECONDS = 3600  # A file without a ticket, untouched for so long, has lost its writer.


def checkpoint_name(path: str) -> str:
    """Like `portable`. A rank writes these unasked, so they may not replace code or settings."""
    name = portable(path)
    if is_code_or_settings(name):
        raise NbdistError(
            f"nbdist.save does not write code, notebooks or hidden files, such as {path}: "
            "choose a name like ckpt.pt."
        )
    return name


class Ticket(msgspec.Struct):
    version: int
    name: str
    saved: float
    notebook: str = ""  # Version 1 names none, and goes to any.


class Outbox:
    """The checkpoints that one notebook may take from a folder."""

    def __init__(self, working_folder: Path, notebook: str = "") -> None:
        self.folder, self._notebook = working_folder / OUTBOX_FOLDER, notebook

    @classmethod
    def of_worker(cls, notebook_key: bytes, port: int, path: str = "") -> Self:
        """These outlast restarts on both sides. A notebook that names its port has no path."""
        return cls(Path.cwd(), f"remote {notebook_key.hex()} {port} {path}".removesuffix(" "))

    @classmethod
    def of_local_agent(cls) -> Self:
        return cls(Path.cwd(), f"local {os.getpid()}")

    @classmethod
    def of_rank(cls, working_folder: Path) -> Self:
        return cls(working_folder, os.environ.pop(_VARIABLE, ""))

    def as_environment(self) -> dict[str, str]:
        """What `of_rank` reads."""
        return {_VARIABLE: self._notebook}

    def put(self, name: str, write: Callable[[BinaryIO], object]) -> None:
        """Takes the place of those of this name that are still waiting."""
        self.folder.mkdir(exist_ok=True)
        if not (ignore := self.folder / ".gitignore").exists():
            ignore.write_text("*\n")
        file = self.folder / f"{secrets.token_hex(8)}.pt"
        older: list[Path] = []

        def write_both(ticket: BinaryIO) -> None:
            with file.open("xb") as stream:
                write(stream)
            older.extend(other for other, it in self.waiting().items() if it.name == name)
            ticket.write(msgspec.json.encode(Ticket(_VERSION, name, time.time(), self._notebook)))

        try:
            write_whole(file.with_suffix(".json"), file.with_suffix(".draft"), write_both)
        except BaseException:
            self.remove(file)
            raise
        for other in older:
            self.remove(other)

    def waiting(self) -> dict[Path, Ticket]:
        """Oldest first."""
        return {file: ticket for file, ticket in self._tickets().items() if self._is_ours(ticket)}

    def waiting_for_others(self) -> dict[Path, Ticket]:
        return {file: it for file, it in self._tickets().items() if not self._is_ours(it)}

    def _is_ours(self, ticket: Ticket) -> bool:
        if ticket.notebook in ("", self._notebook):
            return True
        theirs, ours = ticket.notebook.split(" ", 3), self._notebook.split(" ", 3)
        if theirs[0] == "remote" and theirs[:2] == ours[:2]:
            # A path says more than a port, which may pass from one notebook to another.
            return theirs[3] == ours[3] if theirs[3:] and ours[3:] else theirs[2:3] == ours[2:3]
        # Local ranks work in their notebook's folder, so the next notebook there is their heir.
        kind, _, pid = ticket.notebook.partition(" ")
        return kind == "local" and self._notebook.startswith("local ") and _has_ended(pid)

    def _tickets(self) -> dict[Path, Ticket]:
        found = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
                ticket = msgspec.json.decode(path.read_bytes(), type=Ticket)
                if ticket.version <= _VERSION:
                    found.append((path.with_suffix(".pt"), ticket))
        return dict(sorted(found, key=lambda pair: pair[1].saved))

    def remove(self, file: Path) -> None:
        for suffix in (".json", ".draft", ".pt"):
            # Windows keeps a file that the agent is sending; the agent removes it afterwards.
            with contextlib.suppress(OSError):
                file.with_suffix(suffix).unlink()

    def remove_with_older(self, file: Path) -> None:
        if ticket := (waiting := self.waiting()).get(file):
            named = [other for other, it in waiting.items() if it.name == ticket.name]
            for older in named[: named.index(file)]:
                self.remove(older)
        self.remove(file)

    def remove_if_unwanted(self, file: Path) -> None:
        """It was replaced, or its save failed. In this order, as a draft becomes the ticket."""
        if not any(file.with_suffix(it).exists() for it in (".draft", ".json")):
            self.remove(file)

    def sweep(self) -> None:
        for file in self.folder.glob("*.pt"):
            with contextlib.suppress(OSError):
                is_old = time.time() - os.path.getmtime(file) > _ORPHAN_SECONDS
                if is_old and not file.with_suffix(".json").exists():
                    self.remove(file)


def _has_ended(pid: str) -> bool:
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return True
