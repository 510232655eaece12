"""Which items a free rank gets. Pure."""

import heapq
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

HAND_SECONDS = 1  # Small items are grouped into about this much work.
_GROWTH = 4  # One quick item says little about the next thousand.
_MAX_HAND = 2000
_OVERDUE = 1.5


@dataclass(frozen=True)
class _Hand:
    items: list[int]
    since: float


class ItemDealer:
    """Every item that is not finished is either waiting, or in one rank's hand."""

    def __init__(self, count: int, ranks: Iterable[int]) -> None:
        self.finished: set[int] = set()
        self.left_behind: set[int] = set()  # The ranks whose items went to others.
        self._count, self._ranks = count, set(ranks)
        self._waiting = list(range(count))  # A heap.
        self._hands: dict[int, _Hand] = {}
        self._paces: dict[int, float] = {}  # Seconds for an item.
        self._last_sizes: dict[int, int] = {}

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self._count

    def hand_of(self, rank: int) -> list[int]:
        return self._hands[rank].items if rank in self._hands else []

    def hand_in(self, rank: int, items: Collection[int], seconds: float) -> None:
        """The rank has finished these items, and gives up its others."""
        self.finished.update(items)
        self._take_back(rank)
        if items:
            pace = max(seconds / len(items), 1e-7)
            self._paces[rank] = (self._paces.get(rank, pace) + pace) / 2
            self._last_sizes[rank] = len(items)

    def dismiss(self, rank: int) -> None:
        """The rank will do no more."""
        if self._take_back(rank):
            self.left_behind.add(rank)
        self._ranks.discard(rank)

    def deal(self, rank: int, now: float, absent: Collection[int]) -> list[int]:
        """For a rank with empty hands. With nothing for it at present, ask again later."""
        if rank in absent or rank not in self._ranks:
            return []
        if not self._has_waiting():  # Not sooner: a rank that is out of reach may still be at work.
            self.left_behind.update(other for other in absent if self._take_back(other))
        others = self._ranks.difference(absent, [rank])
        if not self._has_waiting() or self._others_would_be_sooner(rank, others, now):
            return []
        size, items = self._size_for(rank, others), list[int]()
        while len(items) < size and self._has_waiting():
            items.append(heapq.heappop(self._waiting))
        self._hands[rank] = _Hand(items, now)
        return items

    def _has_waiting(self) -> bool:
        while self._waiting and self._waiting[0] in self.finished:  # By a rank that came back.
            heapq.heappop(self._waiting)
        return bool(self._waiting)

    def _take_back(self, rank: int) -> bool:
        unfinished = [item for item in self.hand_of(rank) if item not in self.finished]
        self._hands.pop(rank, None)
        for item in unfinished:
            heapq.heappush(self._waiting, item)
        return bool(unfinished)

    def _size_for(self, rank: int, others: set[int]) -> int:
        if (pace := self._paces.get(rank)) is None:
            return 1
        speeds = 1 / pace + sum(1 / self._paces.get(other, pace) for other in others)
        half_its_share = len(self._waiting) / (pace * speeds) / 2  # So that all end together.
        limits = HAND_SECONDS / pace, _GROWTH * self._last_sizes[rank], half_its_share, _MAX_HAND
        return max(1, int(min(limits)))

    def _others_would_be_sooner(self, rank: int, others: set[int], now: float) -> bool:
        """With all that is waiting, than this rank with one item. A slow PC must not end last."""
        if (own := self._paces.get(rank)) is None:
            return False
        done_by_then = 0
        for other in others & self._paces.keys():
            pace, busy = self._paces[other], 0.0
            if hand := self._hands.get(other):
                expected, spent = pace * len(hand.items), now - hand.since
                if spent > expected * _OVERDUE:
                    continue
                busy = max(0, expected - spent)
            done_by_then += max(0, math.ceil((own - busy) / pace) - 1)
        return done_by_then >= len(self._waiting)
