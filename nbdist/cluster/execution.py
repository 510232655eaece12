"""The state of one cell across its ranks. Pure.

Each rank ends once, by its own report or by its death; whatever comes after that is ignored.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from nbdist.protocol.messages import Activity, CellEnd, Died
from nbdist.protocol.reports import Cell, Wait


@dataclass
class Execution:
    cell: Cell
    running: frozenset[int]
    ends: dict[int, CellEnd] = field(default_factory=dict)
    deaths: dict[int, Died] = field(default_factory=dict)
    waits: dict[int, Wait | None] = field(default_factory=dict)
    disconnected: frozenset[int] = frozenset()  # As the other ranks saw it.

    def on_activity(self, rank: int, activity: Activity) -> None:
        if rank in self.running:
            self.waits[rank] = activity.wait
            self._note_lost(activity.lost)

    def on_end(self, rank: int, end: CellEnd) -> None:
        if rank in self.running:
            self.ends[rank] = end
            self._note_lost([*end.lost, *end.group.left_behind])
            self._leave(rank)

    def on_death(self, rank: int, death: Died) -> None:
        if rank in self.running:
            self.deaths[rank] = death
            self._leave(rank)

    def is_over(self, unreachable: Collection[int]) -> bool:
        """Silence alone may be the laptop's Wi-Fi: a rank is gone only if its peers lost it too."""
        return all(rank in unreachable and rank in self.disconnected for rank in self.running)

    @property
    def failed(self) -> bool:
        ends = list(self.ends.values())
        return bool(self.deaths) or any(end.fault or end.group.error for end in ends)

    def _note_lost(self, ranks: Iterable[int]) -> None:
        self.disconnected = self.disconnected.union(ranks)

    def _leave(self, rank: int) -> None:
        self.waits.pop(rank, None)
        self.running -= {rank}
