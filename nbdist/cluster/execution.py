"""The state of one cell across its ranks. Pure.

Each rank ends once, by its own report or by its death; whatever comes after that is ignored.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from nbdist.protocol.messages import Activity, CellEnd, Died, dropped
from nbdist.protocol.reports import Cell, Wait


@dataclass
class Execution:
    cell: Cell
    running: frozenset[int]
    ends: dict[int, CellEnd] = field(default_factory=dict)
    deaths: dict[int, Died] = field(default_factory=dict)
    waits: dict[int, Wait | None] = field(default_factory=dict)
    lost: frozenset[tuple[int, int]] = frozenset()  # A witness, and a rank that it takes for gone.
    waiting: frozenset[int] = frozenset()  # Those of `running` on which it is still queued.
    drop_reason: str = ""  # Once the notebook has taken it out of the queue.

    def on_begin(self, rank: int) -> None:
        self.waiting -= {rank}

    def on_activity(self, rank: int, activity: Activity) -> None:
        if rank in self.running:
            self.waits[rank] = activity.wait
            self.on_lost(rank, activity.lost)

    def on_end(self, rank: int, end: CellEnd) -> None:
        if rank in self.running:
            self.ends[rank] = end
            self.on_lost(rank, end.lost)
            self._leave(rank)

    def on_death(self, rank: int, death: Died) -> None:
        if rank in self.waiting:
            self.on_end(rank, dropped(self.cell.id, f"rank {rank} has ended"))
        elif rank in self.running:
            self.deaths[rank] = death
            self._leave(rank)

    def on_lost(self, witness: int, ranks: Iterable[int]) -> None:
        others = {pair for pair in self.lost if pair[0] != witness}
        self.lost = frozenset(others).union((witness, rank) for rank in ranks)

    def is_over(self, unreachable: Collection[int]) -> bool:
        """Silence alone may be the laptop's Wi-Fi: a rank is gone only if its peers lost it too."""
        lost = {rank for _, rank in self.lost}
        lost.update(*(end.group.left_behind for end in list(self.ends.values())))
        return all(rank in unreachable and rank in lost for rank in self.running)

    def leader(self) -> int | None:
        """The lowest rank that has neither died nor been lost by a rank that goes on."""
        gone = set(self.deaths).union(rank for _, rank in self.lost)
        gone.update(*(end.group.left_behind for end in list(self.ends.values())))
        return min(set(self.cell.ranks) - gone, default=None)

    @property
    def failed(self) -> bool:
        ends = self._telling_ends()
        return bool(self.deaths) or any(end.fault or end.group.error for end in ends)

    @property
    def has_begun(self) -> bool:
        """On any rank."""
        ran = any(not end.dropped for end in list(self.ends.values()))
        return not self.cell.after or ran or bool(self.deaths or self.running - self.waiting)

    @property
    def trouble(self) -> str:
        """Why the cells that are queued behind it must not run, or ""."""
        troubles = (end.trouble(self.cell.number) for end in self._telling_ends())
        deaths = (f"rank {rank} has ended" for rank in list(self.deaths))
        return next(filter(None, (self.drop_reason, *deaths, *troubles)), "")

    @property
    def has_only_lost_ranks(self) -> bool:
        """Whether it has no trouble but that."""
        faults = (it.trouble(self.cell.number, counts_losses=False) for it in self._telling_ends())
        return not (self.dropped or any(faults))

    @property
    def dropped(self) -> str:
        """Why it has left the queue without running, or ""."""
        return "" if self.has_begun else self.trouble

    def _telling_ends(self) -> list[CellEnd]:
        """Less those of the ranks that it begins without."""
        goes_on = self.cell.outlasts_loss and (self.waiting or self.has_begun)
        return [end for end in list(self.ends.values()) if not (goes_on and end.dropped)]

    def _leave(self, rank: int) -> None:
        self.waits.pop(rank, None)
        self.running -= {rank}
        self.waiting -= {rank}
