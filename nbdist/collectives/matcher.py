"""Decides which calls belong together, and when one can no longer complete.

Pure: messages come in through `receive` and leave through `send`, which must deliver them in order.

- A collective's key is its lane, its cell and its position there, so calls of different cells
  never pair, whatever went wrong in between.
- A rank that gives a call up tells the call's other ranks.
- A rank that has left a cell says so, but only to ranks that turn out to wait for it.
"""

from collections import deque
from collections.abc import Callable

from nbdist.collectives.calls import Call, CellRun, Stage
from nbdist.collectives.messages import (
    NO_CELL,
    Bye,
    Chunk,
    Failed,
    Fault,
    Key,
    Left,
    Message,
    Record,
    StoreValue,
    Verdict,
)
from nbdist.collectives.wording import INTACT, name_with_hosts
from nbdist.ranks import name_ranks
from nbdist.reports import Outcome

_REMEMBERED_CELLS = 64
_FAREWELLS: dict[Outcome, tuple[str, str]] = {
    "finished": (
        "finished the cell without taking part",
        f"Make every rank of the group reach the matching call. {INTACT}",
    ),
    "raised": ("raised an error", f"Mend that error and run the cell again. {INTACT}"),
    "stopped": ("was stopped", INTACT),
}


class Matcher:
    def __init__(self, rank: int, send: Callable[[int, Message], None]) -> None:
        self.rank = rank
        self.hosts: dict[int, str] = {}
        self.running: CellRun | None = None
        self.calls: dict[Key, Call] = {}  # Every unfinished call, oldest first.
        self.dead: dict[int, Fault] = {}
        self.on_failed: Callable[[Call], None] = lambda call: None
        self._send = send
        self._positions: dict[int, dict[str, int]] = {}  # By cell, then by lane.
        self._early_records: dict[Key, dict[int, Record]] = {}
        self._early_faults: dict[Key, Fault] = {}
        self._newest_cell = NO_CELL
        self._farewells: dict[int, Fault] = {}

    def blame(self, rank: int, deed: str, advice: str = "") -> Fault:
        return Fault("abandoned", f"{name_with_hosts([rank], self.hosts)} {deed}", (rank,), advice)

    def stopped(self) -> Fault:
        return self.blame(self.rank, *_FAREWELLS["stopped"])

    def not_selected(self, ranks: list[int]) -> Fault:
        verb = "is" if len(ranks) == 1 else "are"
        return Fault(
            "abandoned",
            f"{name_ranks(ranks)} {verb} not running this cell",
            advice="Run the cell with --ranks all, or pass a group from dist.new_group that "
            f"holds only its ranks. {INTACT}",
        )

    def begin_cell(self, run: CellRun) -> None:
        self.running = run
        self._newest_cell = max(self._newest_cell, run.cell.id)
        run.left.update(self.dead)  # A replacement knows nothing of a cell that began without it.
        self._turn_away_latecomers()

    def cancel_cell(self, outcome: Outcome) -> None:
        """Fail the cell's calls, present and future."""
        run = self.running
        assert run
        run.ended = run.ended or self._farewell(run, outcome)
        for call in list(self.calls.values()):
            if call.cell is run:
                self.fail(call, run.ended)
            elif call.thread and call.thread not in run.older_threads and outcome == "stopped":
                self.fail(call, run.ended, skip=True)

    def end_cell(self, outcome: Outcome) -> None:
        run = self.running
        assert run
        run.ended = run.ended or self._farewell(run, outcome)
        self._farewells[run.cell.id] = run.ended
        if len(self._farewells) > _REMEMBERED_CELLS:
            del self._farewells[next(iter(self._farewells))]
        self._positions.pop(run.cell.id, None)
        self.running = None
        self._turn_away_latecomers()

    def _farewell(self, run: CellRun, outcome: Outcome) -> Fault:
        # Pass the first cause on, so that the end of a chain of waiting ranks names it too.
        cause = run.deadlock or (run.released and run.released.fault)
        if outcome == "raised" and cause:
            return cause
        return self.blame(self.rank, *_FAREWELLS[outcome])

    def why_left(self, cell: int) -> Fault | None:
        """None if this rank is in that cell, or may yet begin it."""
        if cell == NO_CELL or cell > self._newest_cell:
            return None
        if self.running and self.running.cell.id == cell:
            return None
        return self._farewells.get(cell) or self.blame(self.rank, "never began this cell", INTACT)

    def _turn_away_latecomers(self) -> None:
        for key in [*self._early_records, *self._early_faults]:
            if fault := self.why_left(key[1]):
                self._early_faults.pop(key, None)
                for rank in self._early_records.pop(key, ()):
                    self._send(rank, Left(key[1], fault))

    def open(self, call: Call, lane: str) -> None:
        """Give a collective its key. It may have failed already."""
        run = call.cell
        cell = run.cell.id if run else NO_CELL
        if run and run.ended:
            call.key, call.fault = (lane, cell, -id(call)), run.ended
            self.calls[call.key] = call
            return
        positions = self._positions.setdefault(cell, {})
        position = positions.get(lane, 0)
        positions[lane] = position + 1
        call.key = key = (lane, cell, position)
        self.calls[key] = call
        if key in self._early_records:
            call.records = self._early_records.pop(key)
        if key in self._early_faults:
            self.fail(call, self._early_faults.pop(key), tell=False)
        for rank, fault in (run.left if run else self.dead).items():
            if rank in call.ranks and rank not in call.records:
                self.fail(call, fault)
        if run and call.ranks != run.cell.ranks:
            outsiders = [rank for rank in call.ranks if rank not in run.cell.ranks]
            if outsiders:  # Every rank in the cell sees this by itself.
                self.fail(call, self.not_selected(outsiders), tell=False)

    def fail(self, call: Call, fault: Fault, tell: bool = True, skip: bool = False) -> None:
        if call.fault or call.stage is Stage.DONE:
            return
        call.fault = fault
        if tell:
            for rank in call.ranks if call.partner is None else [call.partner]:
                if rank != self.rank and (call.is_collective or call.partner is not None):
                    self._send(rank, Failed(call.key, fault, skip))
        self.on_failed(call)

    def close(self, call: Call) -> None:
        call.stage = Stage.DONE
        call.records, call.chunks = {}, None
        self.calls.pop(call.key, None)
        run, fault = self.running, call.fault
        if fault is None:
            return
        if run and call.cell:
            if call.asynchronous:
                run.unseen = [*(other for other in run.unseen[:16] if not other.seen), call]
            if fault.kind == "deadlock":
                run.deadlock = fault
            elif fault.ranks and self.rank not in fault.ranks:
                run.released = run.released or call

    def receive(self, rank: int, message: Message) -> None:
        if type(message) is Record:
            self._on_record(rank, message)
        elif type(message) is Chunk:
            if call := self.calls.get(message.key):
                call.chunks = call.chunks or {}
                call.chunks.setdefault(rank, deque()).append(message.data)
        elif type(message) is StoreValue:
            if call := self.calls.get(message.key):
                call.entries = {**(call.entries or {}), message.name: message.value}
        elif type(message) is Failed:
            self._on_failed(message.key, message.fault, message.skip)
        elif type(message) is Left:
            if self.running and self.running.cell.id == message.cell:
                self.running.left.setdefault(rank, message.fault)
                self._release(rank, message.fault, self.running)
        elif type(message) is Verdict:
            for key in message.keys:
                if call := self.calls.get(key):
                    self.fail(call, message.fault)
        elif type(message) is Bye:
            self.peer_died(rank, self.blame(rank, "has exited"), midway=False)

    def _on_record(self, rank: int, record: Record) -> None:
        key = record.key
        if call := self.calls.get(key):
            call.records[rank] = record
        elif fault := self.why_left(key[1]):
            self._send(rank, Left(key[1], fault))
        elif self._is_ahead(key):
            self._early_records.setdefault(key, {})[rank] = record

    def _on_failed(self, key: Key, fault: Fault, skip: bool) -> None:
        lane, cell, position = key
        if call := self.calls.get(key):
            self.fail(call, fault, tell=False)
        elif not self._is_ahead(key) or self.why_left(cell):
            return
        elif skip:
            # No cell boundary brings threads back in step, so skip the call that was given up.
            self._positions.setdefault(cell, {})[lane] = position + 1
            self._early_records.pop(key, None)
        else:
            self._early_faults.setdefault(key, fault)

    def _is_ahead(self, key: Key) -> bool:
        lane, cell, position = key
        return position >= self._positions.get(cell, {}).get(lane, 0)

    def _release(self, rank: int, fault: Fault, run: CellRun) -> None:
        for call in list(self.calls.values()):
            needed = call.is_collective and rank in call.ranks and rank not in call.records
            if needed and call.cell is run:
                self.fail(call, fault)

    def peer_died(self, rank: int, fault: Fault, midway: bool = True) -> None:
        """Unless it died `midway`, what it had joined can still complete."""
        self.dead[rank] = fault
        if self.running:
            self.running.left[rank] = fault
        for call in list(self.calls.values()):
            if call.is_collective:
                needed = rank in call.ranks and (midway or rank not in call.records)
            else:
                needed = call.ranks == (rank,) and (midway or call.stage is not Stage.MOVING)
            if needed:
                self.fail(call, fault)
        if midway:
            for records in self._early_records.values():
                records.pop(rank, None)

    def called_from_thread(self, call: Call) -> list[int]:
        """Ranks that `call` waits for, and where one of the user's threads waits in its group."""
        group = call.key[0] + "/"
        waiting = {
            rank
            for (lane, _, _), records in self._early_records.items()
            if lane.startswith(group)
            for rank in records
        }
        return sorted(waiting.intersection(call.missing()))
