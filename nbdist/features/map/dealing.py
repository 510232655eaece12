"""Which tasks a rank takes. Every rank has a dealer of its own, and none leads. Pure.

A rank claims a hand of tasks, and gives the others a moment to refuse. Claims that cross are
settled for the rank that has begun, or else for the lower one. So a task runs twice only if two
ranks cannot hear each other. Each rank takes every nth task first, and the others' from the end,
so even those ranks meet as late as they can.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nbdist.features.map.messages import Answer, Claim

HAND_SECONDS = 1  # Small tasks are grouped into about this much work.
SILENT_TICKS = 30  # After so many seconds without an answer, a rank's hand goes to the others.
_GROWTH = 4  # One quick task says little about the next thousand.
_MAX_HAND = 2000
_OVERDUE = 1.5
_LARGER = 1.05  # Equal cards differ a little in what they have free.


@dataclass
class _Rank:
    hand: set[int] = field(default_factory=set)
    since: float = 0
    pace: float | None = None
    card: float = math.inf  # Until it is known, it may be the largest.
    answered: int = 0
    is_late: bool = False  # A hand was begun without its answer, and nothing has come since.
    silence: int = 0


class Dealer:
    """A task is settled, free, in a hand, waiting for a larger card, or held by a dead rank."""

    def __init__(self, rank: int, ranks: Sequence[int], count: int, card: int = 0) -> None:
        self._is_halted = False
        self._rank, self._count, self._card = rank, count, card
        self._lane, self._lanes = ranks.index(rank), len(ranks)
        self._own = _Rank(card=card)
        self._others = {other: _Rank() for other in ranks if other != rank}
        self._dead: dict[int, _Rank] = {}  # Until their hands are released.
        self._free = set(range(count))
        self._order = sorted(map(self._place_of, self._free))  # A heap. Some are no longer free.
        self._settled: set[int] = set()
        self._passed_on: set[int] = set()  # Until they are settled.
        self._unsaid = Claim(1, [], [], [], None, card)
        self._has_begun = False
        self._last_size = 0
        self._last_tick = -math.inf

    @property
    def is_over(self) -> bool:
        return self._is_halted or len(self._settled) == self._count

    def halt(self) -> None:
        """Nobody is to begin another task. For any thread."""
        self._is_halted = True

    # This rank's own work.

    def claim(self, now: float) -> Claim | None:
        """Give up the present hand, and take the next. None if there is nothing to say yet."""
        if is_tick := now - self._last_tick >= 1:  # Counted, so that its own sleep is one tick.
            self._last_tick = now
            for other in self._others.values():
                other.silence += self._owes_answer(other)
        had_hand = bool(self._own.hand)
        self._replace_hand(self._own, [], now)
        hand = [] if self.is_over else self._choose(now)
        self._replace_hand(self._own, hand, now)
        return self._say(hand) if hand or had_hand or is_tick else None

    @property
    def is_answered(self) -> bool:
        return all(it.is_late or not self._owes_answer(it) for it in self._others.values())

    def begin(self) -> None:
        """With or without the answers."""
        self._has_begun = True
        for other in self._others.values():
            other.is_late = self._owes_answer(other)

    def holds(self, task: int) -> bool:
        return task in self._own.hand and task not in self._settled and not self._is_halted

    def settle(self, task: int) -> None:
        self._note_settled([task])
        self._unsaid.settled.append(task)

    def pass_on(self, task: int) -> bool:
        """Leave it to a larger card. False if there is none, or if it has had that chance."""
        if task in self._passed_on or self._largest_other_card() <= self._card * _LARGER:
            return False
        self._passed_on.add(task)
        self._unsaid.passed_on.append(task)
        return True

    def note_pace(self, tasks: int, seconds: float) -> None:
        pace = max(seconds / tasks, 1e-7)
        self._own.pace, self._last_size = ((self._own.pace or pace) + pace) / 2, tasks

    def leave(self) -> Claim:
        claim = self._say([])
        claim.is_last, claim.halts = True, self._is_halted
        return claim

    # News of the others.

    def hear(self, rank: int, message: Claim | Answer, now: float) -> Answer | None:
        if (other := self._others.get(rank)) is None:
            return None
        other.silence, other.is_late, other.card = 0, False, message.card
        if isinstance(message, Answer):
            other.answered = message.claim
            if message.claim == self._unsaid.number - 1:
                self._give_way(message.refused)
            return None
        if message.halts:
            self.halt()
        other.pace = message.pace
        self._passed_on.update(set(message.passed_on) - self._settled)
        self._free.difference_update(message.passed_on)
        self._note_settled(message.settled)
        self._replace_hand(other, message.hand, now)
        if message.is_last:
            del self._others[rank]
            return None
        if not self._has_begun and rank < self._rank:
            self._give_way(message.hand)
        refused = [it for it in message.hand if it in self._own.hand or it in self._settled]
        return Answer(message.number, refused, self._card)

    def lose(self, rank: int) -> list[int]:
        """Its process has ended, perhaps by one of its tasks. Gives those that await `release`."""
        if (other := self._others.pop(rank, None)) is None:
            return []
        self._dead[rank] = other
        if len(other.hand) > 1:
            return sorted(other.hand)
        self.release(rank, [])
        return []

    def release(self, rank: int, untouched: Iterable[int]) -> None:
        """Free the tasks that a dead rank is known not to have begun. Nobody takes the others."""
        dead = self._dead.pop(rank)
        for task in dead.hand.difference(untouched):
            self.settle(task)
        self._replace_hand(dead, [], dead.since)

    def _owes_answer(self, other: _Rank) -> bool:
        return other.answered < self._unsaid.number - 1

    def _say(self, hand: list[int]) -> Claim:
        claim, self._has_begun = self._unsaid, False
        claim.hand, claim.pace = hand, self._own.pace
        self._unsaid = Claim(claim.number + 1, [], [], [], None, self._card)
        return claim

    def _note_settled(self, tasks: Iterable[int]) -> None:
        for task in tasks:
            self._settled.add(task)
            self._free.discard(task)
            self._passed_on.discard(task)

    def _give_way(self, tasks: Iterable[int]) -> None:
        self._replace_hand(self._own, self._own.hand.difference(tasks), self._own.since)

    def _replace_hand(self, rank: _Rank, tasks: Iterable[int], now: float) -> None:
        before, rank.hand, rank.since = rank.hand, set(tasks), now
        self._free -= rank.hand
        hands = [it.hand for it in (self._own, *self._others.values(), *self._dead.values())]
        for task in (before - self._settled).difference(self._passed_on, *hands):
            self._free.add(task)
            heapq.heappush(self._order, self._place_of(task))

    def _place_of(self, task: int) -> int:
        """In this rank's order. Applied to a place, it gives the task again."""
        is_own = task < self._count and task % self._lanes == self._lane
        return task if is_own else 2 * self._count - task

    def _heard(self) -> list[_Rank]:
        return [other for other in self._others.values() if other.silence < SILENT_TICKS]

    def _largest_other_card(self) -> float:
        return max((other.card for other in self._heard()), default=0)

    def _choose(self, now: float) -> list[int]:
        heard = self._heard()
        hands = [other.hand for other in heard]
        waiting = self._passed_on.difference(*hands)
        if waiting and self._card >= self._largest_other_card():
            return [min(waiting)]
        if not self._free:  # Not sooner: a rank that is silent may still be at work.
            held = {task for other in self._others.values() for task in other.hand}
            return sorted((held - self._settled).difference(self._passed_on, *hands))[:1]
        if self._others_would_be_sooner(heard, now):
            return []
        size, hand = self._hand_size(heard), list[int]()
        while self._free and len(hand) < size:
            if (task := self._place_of(heapq.heappop(self._order))) in self._free:
                self._free.remove(task)
                hand.append(task)
        return hand

    def _hand_size(self, others: list[_Rank]) -> int:
        if (pace := self._own.pace) is None:
            return 1
        speeds = 1 / pace + sum(1 / (other.pace or pace) for other in others)
        half_its_share = len(self._free) / (pace * speeds) / 2  # So that all end together.
        limits = HAND_SECONDS / pace, _GROWTH * self._last_size, half_its_share, _MAX_HAND
        return max(1, int(min(limits)))

    def _others_would_be_sooner(self, others: list[_Rank], now: float) -> bool:
        """With all that is free, than this rank with one task. A slow PC must not end last."""
        if (own := self._own.pace) is None:
            return False
        done_by_then = 0
        for other in others:
            if (pace := other.pace) is None:
                continue
            expected, spent = pace * len(other.hand), now - other.since
            if not other.hand or spent <= expected * _OVERDUE:
                busy = max(0, expected - spent)
                done_by_then += max(0, math.ceil((own - busy) / pace) - 1)
        return done_by_then >= len(self._free)
