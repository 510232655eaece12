"""Decides which calls belong together, and when one can no longer complete.

Pure: messages come in through `receive` and leave through `send`, which must deliver them in order.

- A collective's key is its queue, its cell and its position there, so calls of different cells
  never pair, whatever went wrong in between.
- A rank that gives a call up tells the call's other ranks.
- A rank that has left a cell says so, but only to ranks that turn out to wait for it.

Calls from the user's own threads have no cell to keep them in step, and Stop withdraws some of
them. So such a call takes its position only when its turn comes, and is matched only once every
member has confirmed it. A call that is withdrawn before it has confirmed makes its position void,
and the other members' calls move on to the next.
"""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from nbdist.group.rules.calls import Call, CellRun, Stage
from nbdist.group.rules.messages import (
    NO_CELL,
    Bye,
    CellStopped,
    Chunk,
    Confirm,
    Failed,
    Fault,
    Key,
    Left,
    Message,
    Record,
    StoreValue,
    Verdict,
)
from nbdist.group.rules.phrases import INTACT
from nbdist.protocol.reports import Outcome
from nbdist.ranks import name_ranks, name_with_hosts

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
        self.on_cell_end: Callable[[CellRun], None] = lambda run: None
        self.on_peer_died: Callable[[int], None] = lambda rank: None
        self.stopped_cells: dict[int, Fault] = {}  # Here, or on any other rank.
        self._send = send
        self._positions: dict[int, dict[str, int]] = {}  # By cell, then by queue.
        self._early_records: dict[Key, dict[int, Record]] = {}
        self._early_faults: dict[Key, Fault] = {}
        self._void: set[Key] = set()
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
        if outcome == "stopped":
            # A rank that has finished the cell gets no Stop, but its threads may live on.
            self._tell(run.cell.ranks, CellStopped(run.cell.id, self.stopped()))
            self._stop_threads(run.cell.id, self.stopped())

    def _stop_threads(self, cell: int, fault: Fault) -> None:
        self.stopped_cells.setdefault(cell, fault)
        for call in list(self.calls.values()):
            if call.started_by == cell:
                self.fail(call, fault, skip=self.rank not in call.confirmed)

    def _tell(self, ranks: Iterable[int], message: Message) -> None:
        for rank in ranks:
            if rank != self.rank:
                self._send(rank, message)

    def end_cell(self, outcome: Outcome) -> None:
        run = self.running
        assert run
        run.ended = run.ended or self._farewell(run, outcome)
        self._remember(run.cell.id, run.ended)
        self._positions.pop(run.cell.id, None)
        self.running = None
        self.on_cell_end(run)
        self._turn_away_latecomers()

    def skip_cell(self, cell: int) -> None:
        """This rank will never begin it, although others may have."""
        self._remember(cell, self.blame(self.rank, "never began this cell", INTACT))
        self._turn_away_latecomers()

    def _remember(self, cell: int, farewell: Fault) -> None:
        self._farewells[cell] = farewell
        if len(self._farewells) > _REMEMBERED_CELLS:
            del self._farewells[next(iter(self._farewells))]

    def _farewell(self, run: CellRun, outcome: Outcome) -> Fault:
        # Pass the first cause on, so that the end of a chain of waiting ranks names it too.
        cause = run.deadlock or (run.released and run.released.fault)
        if outcome == "raised" and cause:
            return cause
        return self.blame(self.rank, *_FAREWELLS[outcome])

    def why_left(self, cell: int) -> Fault | None:
        """None if this rank is in that cell, or may yet begin it."""
        if cell == NO_CELL or cell > self._newest_cell:
            return self._farewells.get(cell)
        if self.running and self.running.cell.id == cell:
            return None
        return self._farewells.get(cell) or self.blame(self.rank, "never began this cell", INTACT)

    def _turn_away_latecomers(self) -> None:
        for key in [*self._early_records, *self._early_faults]:
            if fault := self.why_left(key[1]):
                self._early_faults.pop(key, None)
                for rank in self._early_records.pop(key, ()):
                    self._send(rank, Left(key[1], fault))

    def open(self, call: Call, queue: str) -> None:
        """Register a collective. It may have failed already."""
        run = call.cell
        if not call.thread and not (run and run.ended):
            self._place(call, queue)
            return
        call.key = (queue, run.cell.id if run else NO_CELL, -id(call))  # It has no position.
        call.fault = run.ended if run else self.stopped_cells.get(call.started_by)
        self.calls[call.key] = call

    def take_turn(self, call: Call) -> None:
        """The calls before it in its queue are done."""
        if not call.thread or call.started_by in self.stopped_cells:
            return
        del self.calls[call.key]
        fault, call.fault = call.fault, None
        self._place(call, call.key[0])
        if fault:  # The others could not be told while it had no position.
            self.fail(call, fault)

    def _place(self, call: Call, queue: str) -> None:
        run = call.cell
        cell = run.cell.id if run else NO_CELL
        positions = self._positions.setdefault(cell, {})
        position = positions.get(queue, 0)
        while not run and (queue, cell, position) in self._void:
            self._void.remove((queue, cell, position))
            position += 1
        positions[queue] = position + 1
        call.key = key = (queue, cell, position)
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

    def announce(self, call: Call, records: dict[int, Record]) -> None:
        """Give each member, this rank too, its record of the call."""
        for rank, record in records.items():
            if rank != self.rank:
                self._send(rank, record)
        call.records[self.rank], call.stage = records[self.rank], Stage.WAITING
        if call.thread:
            call.announced = records
            self._confirm(call)

    def _confirm(self, call: Call) -> None:
        if len(call.records) == len(call.ranks) and not call.fault:
            self._tell(call.ranks, Confirm(call.key))
            self._on_confirm(self.rank, call)

    def _on_confirm(self, rank: int, call: Call) -> None:
        call.confirmed |= {rank}
        if call.fault_if_matched and call.is_matched():
            self.fail(call, call.fault_if_matched, tell=False)

    def _move_on(self, call: Call) -> None:
        call.records, call.confirmed, call.fault_if_matched = {}, frozenset(), None
        self.take_turn(call)
        if call.announced and not call.fault:
            records = {rank: replace(at, key=call.key) for rank, at in call.announced.items()}
            self.announce(call, records)

    def fail(self, call: Call, fault: Fault, tell: bool = True, skip: bool = False) -> None:
        if call.fault or call.stage is Stage.DONE:
            return
        call.fault = fault
        if tell and call.partner is not None:
            self._tell([call.partner], Failed(call.key, fault))
        elif tell and call.is_collective and call.key[2] >= 0:
            self._tell(call.ranks, Failed(call.key, fault, skip))
        self.on_failed(call)

    def close(self, call: Call) -> None:
        call.stage = Stage.DONE
        call.records, call.chunks, call.announced = {}, None, None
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
            self._on_failed(rank, message.key, message.fault, message.skip)
        elif type(message) is Confirm:
            if call := self.calls.get(message.key):
                self._on_confirm(rank, call)
        elif type(message) is CellStopped:
            self._stop_threads(message.cell, message.fault)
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
            if call.thread:
                self._confirm(call)
        elif fault := self.why_left(key[1]):
            self._send(rank, Left(key[1], fault))
        elif self._is_ahead(key) and key not in self._void:
            self._early_records.setdefault(key, {})[rank] = record

    def _on_failed(self, rank: int, key: Key, fault: Fault, skip: bool) -> None:
        if call := self.calls.get(key):
            if skip and not call.fault:
                self._move_on(call)
            elif rank in call.confirmed and not call.is_matched():
                call.fault_if_matched = fault  # Another member may yet make the position void.
            else:
                self.fail(call, fault, tell=False)
        elif not self._is_ahead(key) or self.why_left(key[1]) or key in self._void:
            return
        elif skip:
            self._void.add(key)
            self._early_records.pop(key, None)
            self._early_faults.pop(key, None)
        else:
            self._early_faults.setdefault(key, fault)

    def _is_ahead(self, key: Key) -> bool:
        queue, cell, position = key
        return position >= self._positions.get(cell, {}).get(queue, 0)

    def _release(self, rank: int, fault: Fault, run: CellRun) -> None:
        for call in list(self.calls.values()):
            needed = call.is_collective and rank in call.ranks and rank not in call.records
            if needed and call.cell is run:
                self.fail(call, fault)

    def peer_died(self, rank: int, fault: Fault, midway: bool = True) -> None:
        """Unless it died `midway`, what it had joined can still complete."""
        self.dead[rank] = fault
        self.on_peer_died(rank)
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
            for key, records in self._early_records.items():
                if records.pop(rank, None):  # It may be alive after all, and waiting.
                    self._early_faults.setdefault(key, fault)
                    self._send(rank, Failed(key, fault))

    def peer_returned(self, rank: int) -> None:
        """It was taken for dead. It is told of every call that failed meanwhile."""
        fault = self.dead.pop(rank, None)
        if self.running and fault and self.running.left.get(rank) is fault:
            del self.running.left[rank]

    def called_from_thread(self, call: Call) -> list[int]:
        """Ranks that `call` waits for, and where one of the user's threads waits in its group."""
        group = call.key[0] + "/"
        waiting = {
            rank
            for (queue, _, _), records in self._early_records.items()
            if queue.startswith(group)
            for rank in records
        }
        return sorted(waiting.intersection(call.missing()))
