"""The background cells that wait their turn on this rank. Pure.

The ranks settle that among themselves, so that the queue goes on while the notebook is away.

- A cell begins once each cell ahead of it has ended well on every one of that cell's ranks.
- Otherwise it is dropped, and that counts as a bad end for the cells behind it.
- A cell that outlasts a loss begins without a rank that died, or that the others left behind.
- A rank is asked how a cell ended, and answers when it has. The question may come before the cell.
"""

from collections import defaultdict
from collections.abc import Callable, Collection

from msgspec.structs import replace

from nbdist.protocol.messages import AskEnd, Execute, TellEnd

_REMEMBERED_ENDS = 256  # More than a queue holds.


class CellQueue:
    def __init__(
        self,
        send: Callable[[int, AskEnd | TellEnd], None],
        begin: Callable[[Execute], None],
        drop: Callable[[Execute, str], None],
    ) -> None:
        """`send` also takes this rank's own number."""
        self._send, self._begin, self._drop = send, begin, drop
        self._waiting: dict[int, tuple[Execute, set[tuple[int, int]]]] = {}  # For cells on ranks.
        self._ends: dict[int, TellEnd] = {}
        self._askers: defaultdict[int, set[int]] = defaultdict(set)

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def add(self, execute: Execute, dead: Collection[int]) -> None:
        awaited = {(cell, rank) for cell, ranks in execute.awaited.items() for rank in ranks}
        self._waiting[execute.cell.id] = execute, awaited
        for rank in dead:
            self.on_gone(rank)
        for cell, rank in sorted(awaited):
            self._send(rank, AskEnd(cell))

    def receive(self, rank: int, message: AskEnd | TellEnd) -> None:
        if isinstance(message, TellEnd):
            self._on_told(rank, message)
        elif message.cell in self._ends:
            self._tell(rank, self._ends[message.cell])
        else:
            self._askers[message.cell].add(rank)

    def on_end(self, cell: int, trouble: str, lost: tuple[int, ...] = ()) -> None:
        """Of any cell on this rank."""
        self._ends[cell] = end = TellEnd(cell, trouble, lost)
        if len(self._ends) > _REMEMBERED_ENDS:
            del self._ends[next(iter(self._ends))]
        for rank in sorted(self._askers.pop(cell, ())):
            self._tell(rank, end)

    def on_gone(self, rank: int) -> None:
        for cell, (execute, awaited) in list(self._waiting.items()):
            if execute.cell.outlasts_loss:
                ranks = tuple(it for it in execute.cell.ranks if it != rank)
                awaited -= {(ahead, rank) for ahead in execute.cell.after}
                execute = replace(execute, cell=replace(execute.cell, ranks=ranks))
                self._waiting[cell] = execute, awaited
                self._begin_if_due(cell)
            elif rank in execute.cell.ranks or any(rank == it for _, it in awaited):
                self.drop(cell, f"rank {rank} has ended")

    def drop(self, cell: int, why: str) -> bool:
        """False if it is not waiting."""
        if entry := self._waiting.pop(cell, None):
            self._drop(entry[0], why)
            self.on_end(cell, why)
        return bool(entry)

    def drop_all(self, why: str) -> None:
        for cell in list(self._waiting):
            self.drop(cell, why)

    def _tell(self, rank: int, end: TellEnd) -> None:
        """A rank that was left behind must drop its queue, which goes on without it."""
        self._send(rank, replace(end, lost=()) if rank in end.lost else end)

    def _on_told(self, rank: int, told: TellEnd) -> None:
        for cell, (execute, awaited) in list(self._waiting.items()):
            if (told.cell, rank) not in awaited:
                continue
            awaited.remove((told.cell, rank))
            if told.trouble and not (told.lost and execute.cell.outlasts_loss):
                self.drop(cell, told.trouble)
                continue
            for lost in set(told.lost).intersection(execute.cell.ranks):
                self.on_gone(lost)
            self._begin_if_due(cell)

    def _begin_if_due(self, cell: int) -> None:
        if cell in self._waiting and not self._waiting[cell][1]:
            self._begin(self._waiting.pop(cell)[0])
