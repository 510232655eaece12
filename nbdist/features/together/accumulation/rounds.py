"""Which contributions make up a round, so that all survivors count the same ones. Pure.

A rank may die when its contribution has reached only some of the others. So each passes on what it
holds from a rank that has gone, and then says that it has. A round ends without that rank only
when all others have said so. No rank is over one round ahead, so one old round is kept,
until all have finished it.
"""

from collections import defaultdict
from typing import Generic, TypeVar

T = TypeVar("T")


class Rounds(Generic[T]):
    def __init__(self, rank: int, ranks: tuple[int, ...]) -> None:
        self.number = 0  # Of the round that is being gathered.
        self.members = sorted(ranks)  # Those whose contributions made up the last one.
        self.flushed: dict[int, frozenset[int]] = {}  # By rank: whom it last counted as gone.
        self._rank = rank
        self._finished: dict[int, int] = {}  # By rank: the last round that it is known to have.
        self._gone: frozenset[int] = frozenset()
        self._held: dict[int, dict[int, T]] = defaultdict(dict)

    def add(self, number: int, origin: int, contribution: T) -> None:
        if number >= self.number and origin in self.members:
            self._held[number].setdefault(origin, contribution)

    def leave_behind(self, gone: frozenset[int]) -> list[T]:
        """Returns what to pass on to the others."""
        self._gone = gone
        return [it for held in self._held.values() for origin, it in held.items() if origin in gone]

    def awaited(self, is_last: bool = False) -> list[int]:
        """The last round only shows that nobody needs the one before, so ranks may differ on it."""
        missing = [rank for rank in self.members if rank not in self._held[self.number]]
        living = [rank for rank in missing if rank not in self._gone]
        if living or not missing or is_last:
            return living
        others = [rank for rank in self.members if rank != self._rank and rank not in self._gone]
        return [rank for rank in others if self.flushed.get(rank) != self._gone]

    def finish(self) -> dict[int, T]:
        """Call once nobody is awaited."""
        held = dict(sorted(self._held[self.number].items()))
        self.members = list(held)
        self._held.pop(self.number - 1, None)
        self.number += 1
        self.note_finished(self._rank, self.number - 1)
        return held

    def note_finished(self, rank: int, number: int) -> None:
        self._finished[rank] = number
        if self.all_have(self.number - 1):
            self._held.pop(self.number - 1, None)

    def all_have(self, number: int) -> bool:
        """Or there is nobody to pass anything on to."""
        living = [rank for rank in self.members if rank not in self._gone]
        return len(self.members) < 3 or all(self._finished.get(it, -1) >= number for it in living)
