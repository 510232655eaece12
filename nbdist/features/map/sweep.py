"""A map as the notebook keeps it, from its start until it is finished or another takes its name.

A sweep runs in rounds, and each round is one cell. `--rest` adds a round, and so does the loss of a
machine. All that a restarted notebook needs is in the ticket and the files of results.
"""

import contextlib
import os
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import psutil

from nbdist.disk.copying import explained
from nbdist.errors import NbdistError
from nbdist.features.map import folders, records
from nbdist.machine.folders import maps_folder
from nbdist.machine.whole_files import write_lasting

_VERSION = 1


class SweepTicket(msgspec.Struct):
    sweep: str
    notebook: str
    name: str  # The variable's.
    count: int
    fingerprint: str
    started: float
    function: str = ""  # Its name.
    line: str = ""  # What finishes it. Empty if it was started from Python.
    keep_going: bool = False
    rounds: int = 0
    first_round: int = 1  # Of the latest command.
    machines: dict[str, str] = {}  # By key, the names of the PCs that took part.
    reported: int = -1  # How many bytes of results there were when the variable was last set.
    was_set: bool = False  # The variable has had some of its results.
    holder: tuple[int, float] | None = None  # The process whose cluster has it, and its start.
    version: int = _VERSION


@dataclass(frozen=True)
class Failure:
    items: Sequence[int]
    how: str
    rank: int | None = None
    error: str = ""


class Sweep:
    """For the thread that runs the user's commands, since unpacking runs the user's code."""

    def __init__(self, ticket: SweepTicket) -> None:
        self.ticket, self.id, self.folder = ticket, ticket.sweep, folders.folder_of(ticket.sweep)
        self.items: Sequence[Any] = ()  # While a command of this process is at work on them.
        self.is_in_use = False  # By a command, whose thread alone may touch it.
        self.value_id: int | None = None  # Of the value in its variable that it may replace.
        self.results: dict[int, Any] = {}
        self.running: dict[tuple[int, int], list[int]] = {}  # By round and rank.
        # These four are about the latest command.
        self.faults: dict[int, str] = {}  # The errors with which ranks gave up.
        self.failures: list[Failure] = []
        self.counts: Counter[int] = Counter()
        self.passed_on: set[int] = set()
        self._offsets: dict[str, int] = {}
        self._unreadable: set[str] = set()

    def as_list(self) -> list[Any]:
        return list(map(self.results.get, range(self.ticket.count)))

    def missing(self) -> list[int]:
        return [item for item in range(self.ticket.count) if item not in self.results]

    def untried(self) -> list[int]:
        failed = {item for failure in self.failures for item in failure.items}
        return [item for item in self.missing() if item not in failed]

    @property
    def is_complete(self) -> bool:
        return len(self.results) == self.ticket.count

    @property
    def has_unreadable(self) -> bool:
        """Results that this process could not unpack. They are only on disk."""
        return bool(self._unreadable)

    @property
    def size(self) -> int:
        return sum(folders.result_sizes(self.folder).values())

    def begin_again(self) -> None:
        """For `--rest`. A result that could not be unpacked gets another try."""
        self.ticket.first_round, self.ticket.reported = self.ticket.rounds + 1, -1
        self.faults, self.failures, self.counts, self.passed_on = {}, [], Counter(), set()
        while self._unreadable:
            self._offsets.pop(self._unreadable.pop(), None)
        self.read()

    def read(self) -> None:
        """Take in the records that have reached this disk. Stop may fall anywhere in it."""
        for name, size in sorted(folders.result_sizes(self.folder).items()):
            if size > (offset := self._offsets.get(name, 0)):
                writer = folders.round_and_rank(name)
                with explained("read", self.folder / name), open(self.folder / name, "rb") as file:
                    if records.check_version(file):
                        file.seek(offset or file.tell())
                        while record := records.read(file, size):
                            self._take(record, name, *writer)
                            self._offsets[name] = file.tell()

    def _take(self, record: records.StoredRecord, name: str, round_number: int, rank: int) -> None:
        kind, items = record.header.kind, record.header.items
        is_latest = round_number >= self.ticket.first_round
        self.running[round_number, rank] = items if kind == "began" else []
        if kind == "failed" and is_latest:
            self.failures.append(Failure(items, "failed", rank, record.header.text))
        elif kind == "passed on" and is_latest:
            self.passed_on.update(items)
        elif kind in ("result", "results") and not all(item in self.results for item in items):
            try:
                rows: Any = record.unpack() if kind == "results" else [record.unpack()]
            except NbdistError as error:
                self._unreadable.add(name)
                if is_latest:
                    how = "has a result that cannot reach the notebook"
                    self.failures.append(Failure(items, how, None, str(error).rstrip(".")))
                return
            before = len(self.results)
            for item, row in zip(items, rows, strict=True):
                self.results.setdefault(item, row)
            self.counts[rank] += (len(self.results) - before) * is_latest

    def save(self, is_held: bool = True) -> None:
        self.ticket.holder = (os.getpid(), psutil.Process().create_time()) if is_held else None
        path, encoded = self.folder.with_suffix(".json"), msgspec.json.encode(self.ticket)
        with explained("write", path):
            write_lasting(path, path.with_suffix(f".{secrets.token_hex(4)}"), encoded)

    def remove(self) -> None:
        """The PCs remove their copies once they are seen to have no ticket here."""
        self.folder.with_suffix(".json").unlink(missing_ok=True)
        folders.remove(self.id)


def has_ticket(sweep: str) -> bool:
    return folders.folder_of(sweep).with_suffix(".json").exists()


def unheld_tickets() -> list[SweepTicket]:
    """Those that no running cluster has, the oldest first."""
    found = []
    for path in maps_folder().glob("*.json"):
        with contextlib.suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
            ticket = msgspec.json.decode(path.read_bytes(), type=SweepTicket)
            if ticket.version <= _VERSION and ticket.sweep == path.stem and not _is_held(ticket):
                found.append(ticket)
    return sorted(found, key=lambda ticket: ticket.started)


def _is_held(ticket: SweepTicket) -> bool:
    with contextlib.suppress(psutil.Error):
        if ticket.holder:
            process = psutil.Process(ticket.holder[0])
            is_same = abs(process.create_time() - ticket.holder[1]) < 2  # Clocks get adjusted.
            return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def this_laptop() -> str:
    """Several laptops may use one PC, and each must remove only its own sweeps there."""
    path = maps_folder() / "laptop"
    with explained("write", path):
        if not path.exists():
            name = secrets.token_hex(6)
            write_lasting(path, path.with_suffix(f".{name}"), name.encode())
        return path.read_text().strip()
