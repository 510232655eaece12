"""The state of one operation and of one cell, on one rank."""

import enum
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import CollectiveAbandoned, CollectiveError, CollectiveMismatch, Deadlock
from nbdist.group.rules.messages import NO_CELL, Fault, Key, Record
from nbdist.protocol.reports import Cell, Sample


class Stage(enum.Enum):
    PREPARING = enum.auto()  # Queued behind another call, or being copied to the host.
    WAITING = enum.auto()  # For the other ranks to arrive.
    MOVING = enum.auto()
    DONE = enum.auto()


class Call:
    """A collective, send or recv. Most fields keep the class's default, which costs nothing."""

    key: Key = ("", NO_CELL, 0)
    stage = Stage.PREPARING
    fault: Fault | None = None
    seen = False  # Whether the user's code was told of the fault.
    asynchronous = False
    is_collective = True
    root: int | None = None
    reduction = ""
    callback = ""  # The name of the future's callback that made the call.
    nbytes = 0
    matched = 0.0
    deadline: float | None = None
    # Only while data moves: pieces from each rank, and entries for building a Gloo group.
    chunks: dict[int, deque[bytearray]] | None = None
    entries: dict[str, bytes] | None = None
    # Only for sends and recvs: the rank on the other end, once it is known.
    partner: int | None = None
    # Only for calls from the user's own threads.
    started_by = NO_CELL  # The cell that started the thread.
    announced: dict[int, Record] | None = None  # What it has told each member.
    confirmed: frozenset[int] = frozenset()
    fault_if_matched: Fault | None = None  # Of a member that gave up after it had confirmed.
    before: tuple[Sample, ...] = ()
    after: tuple[Sample, ...] = ()
    result: Any = None
    on_done: tuple[Callable[[], None], ...] = ()

    def __init__(
        self,
        kind: str,
        ranks: tuple[int, ...],
        where: str,
        cell: "CellRun | None",
        called: float,
        thread: object = None,
    ) -> None:
        self.kind = kind
        self.ranks = ranks  # The group's members; for a send or recv, its possible partners.
        self.where = where
        self.cell = cell  # None for a call from one of the user's own threads.
        self.called = called
        self.thread = thread  # Which of the user's own threads.
        self.records: dict[int, Record] = {}

    def missing(self) -> tuple[int, ...]:
        """The ranks that it waits for."""
        if self.stage is not Stage.WAITING:
            return ()
        return tuple(rank for rank in self.ranks if rank not in self.records)

    def is_matched(self) -> bool:
        """Whether all ranks have come to this collective."""
        return len(self.confirmed if self.thread else self.records) == len(self.ranks)

    def summary(self) -> str:
        """One sentence on its fault."""
        assert self.fault
        return f"{self.kind} at {self.where} cannot complete: {self.fault.text}."

    def error(self) -> CollectiveError:
        """A new exception each time: a stored one would pin the frames that it passed through."""
        assert self.fault
        if self.fault.kind == "abandoned":
            return CollectiveAbandoned(f"{self.summary()}\n{self.fault.advice}".strip())
        return (Deadlock if self.fault.kind == "deadlock" else CollectiveMismatch)(self.fault.text)


@dataclass(eq=False)
class Blocked:
    """The cell's thread is waiting, with no time limit."""

    call: Call | None  # None: for all of its collectives, at the end of the cell.
    since: float


@dataclass(eq=False)
class CellRun:
    """A cell while it runs on this rank."""

    cell: Cell
    thread: int = 0
    older_threads: frozenset[object] = frozenset()
    left: dict[int, Fault] = field(default_factory=dict)  # Ranks that will start nothing more.
    needs_all: bool = False  # Nothing in it can go on without one of its ranks.
    ended: Fault | None = None  # Once set, the cell's later calls fail with it.
    blocked: Blocked | None = None
    callbacks: int = 0  # Futures whose callbacks are running.
    callbacks_added: Counter[str] = field(default_factory=Counter)
    released: Call | None = None  # The first call that another rank's fault ended.
    deadlock: Fault | None = None
    unseen: list[Call] = field(default_factory=list)  # Failed while nobody was waiting for them.
    half_written: list[str] = field(default_factory=list)
