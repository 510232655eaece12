"""Who takes which batch. Pure: updates come in, updates for all other ranks go out.

- Every batch has one holder. At first they are dealt in turn, and only its holder passes one on.
- A rank that would finish well after another passes it some of its last batches, unasked. So the
  other's hand is refilled before it is empty, and nobody waits for an answer.
- When a rank has gone, the others each send a census. From the same censuses they work out the
  same new holders for its unfinished batches.
- A stream's batches are added as they are read, by whichever rank is first.
"""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from statistics import fmean

from nbdist.features.together.messages import BatchUpdate, Move

_PACES_KEPT = 8
_UNEVEN = 0.6  # Passing batches on sooner would only chase the noise in the paces.


class BatchDealer:
    def __init__(self, rank: int, ranks: Sequence[int], count: int | None) -> None:
        self.count = 0  # Of the batches that are known so far.
        self.length = count  # None until a stream's end is known.
        self.done: set[int] = set()
        self.taken = 0  # By this rank.
        self.scheduled = dict.fromkeys(ranks, 0)
        self.hand = deque[int]()
        self._rank, self._ranks = rank, ranks
        self._moved: dict[int, tuple[int, int]] = {}
        self._held = Counter[int]()  # Unfinished batches, by holder.
        self._paces: dict[int, float] = {}
        self._own_paces: deque[float] = deque(maxlen=_PACES_KEPT)
        self._current: tuple[int, float] | None = None  # A batch, and when it was begun.
        self._gone: list[int] = []
        self._censuses: dict[int, BatchUpdate] = {}
        # Once all censuses are in: the hops and holder of each batch that moved, and those done.
        self._settled: tuple[dict[int, tuple[int, int]], set[int]] | None = None
        self._has_ended = False  # This rank's own stream.
        self._add(count or 0)

    @property
    def is_over(self) -> bool:
        return len(self.done) == self.count == self.length

    def help_for_the_fastest(self) -> float:
        """The other ranks' summed speed, as a share of its own. 1 until two paces are known."""
        speeds = [1 / pace for rank in self._present() if (pace := self._paces.get(rank))]
        return sum(speeds) / max(speeds) - 1 if len(speeds) > 1 else 1

    def extend(self, count: int, has_ended: bool) -> list[BatchUpdate]:
        """This rank has read so many batches of a stream."""
        is_news = count > self.count or has_ended != self._has_ended
        self._add(count)
        if has_ended:
            self._has_ended = True
            self._note_length(count)
        return [self._note([], [])] if is_news else []

    def begin(self, now: float) -> int | None:
        """The next batch, which is no longer passed on. None if this rank's hand is empty."""
        if not self.hand:
            return None
        self._current = self.hand.popleft(), now
        return self._current[0]

    def finish(self, now: float, scheduled: int) -> list[BatchUpdate]:
        if self._current is None:
            return []
        (batch, begun), self._current = self._current, None
        self._own_paces.append(max(now - begun, 1e-6))
        self._paces[self._rank] = fmean(self._own_paces)
        self.scheduled[self._rank] = scheduled
        self.taken += 1
        self._mark_done(batch)
        return [self._note([batch], self._pass_on(now))]

    def receive(self, rank: int, update: BatchUpdate, now: float) -> list[BatchUpdate]:
        self._paces[rank], self.scheduled[rank] = update.pace, update.scheduled
        self._add(update.count)
        self._note_length(update.length)
        for batch in update.done:
            self._mark_done(batch)
        self._learn(update.moves)
        if update.census is not None:
            self._censuses[rank] = update
            self._settle()
        return self.tick(now)

    def tick(self, now: float) -> list[BatchUpdate]:
        """A rank that is stuck in one batch gives the rest away."""
        moves = self._pass_on(now)
        return [self._note([], moves)] if moves else []

    def leave_behind(self, gone: Collection[int]) -> list[BatchUpdate]:
        """Call with all that have gone so far, and pass on nothing more from them."""
        if sorted(gone) == self._gone:
            return []
        self._gone, self._settled = sorted(gone), None
        moves = [(batch, *place) for batch, place in self._moved.items()]
        census = self._censuses[self._rank] = self._note(sorted(self.done), moves, self._gone)
        self._settle()
        return [census]

    def _note(
        self, done: list[int], moves: list[Move], census: list[int] | None = None
    ) -> BatchUpdate:
        pace = self._paces.get(self._rank, 0)
        scheduled = self.scheduled[self._rank]
        return BatchUpdate(pace, scheduled, done, moves, census, self.count, self.length)

    def _note_length(self, length: int | None) -> None:
        if length is not None:
            self.length = length if self.length is None else min(length, self.length)

    def _add(self, count: int) -> None:
        new, self.count = range(self.count, count), max(self.count, count)
        holders = {batch: self._first_place(batch)[1] for batch in new}
        self._held.update(holders.values())
        self.hand.extend(batch for batch, holder in holders.items() if holder == self._rank)
        self._deal_orphans(new)

    def _present(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._gone]

    def _first_place(self, batch: int) -> tuple[int, int]:
        return 0, self._ranks[batch % len(self._ranks)]

    def _place(self, batch: int) -> tuple[int, int]:
        return self._moved.get(batch) or self._first_place(batch)

    def _mark_done(self, batch: int) -> None:
        if batch not in self.done:
            self.done.add(batch)
            self._held[self._place(batch)[1]] -= 1

    def _learn(self, moves: list[Move]) -> None:
        for batch, hops, holder in moves:
            known_hops, known_holder = self._place(batch)
            if hops <= known_hops:
                continue
            self._moved[batch] = hops, holder
            if batch not in self.done:
                self._held[known_holder] -= 1
                self._held[holder] += 1
                if holder == self._rank:
                    self.hand.append(batch)

    def _pass_on(self, now: float) -> list[Move]:
        pace = max(self._paces.get(self._rank, 0), now - self._current[1] if self._current else 0)
        others = [rank for rank in self._present() if rank != self._rank and self._paces.get(rank)]
        if not pace or not others:
            return []
        taker = min(others, key=lambda rank: (self._held[rank] + 1) * self._paces[rank])
        mine, theirs = self._held[self._rank] * pace, self._held[taker] * self._paces[taker]
        if theirs > _UNEVEN * mine:
            return []
        count = min(int((mine - theirs + pace / 2) / (pace + self._paces[taker])), len(self.hand))
        batches = sorted(self.hand.pop() for _ in range(count))
        moves = [(batch, self._place(batch)[0] + 1, taker) for batch in batches]
        self._learn(moves)
        return moves

    def _settle(self) -> None:
        censuses = [self._censuses.get(rank) for rank in self._present()]
        alike = [census for census in censuses if census and census.census == self._gone]
        if len(alike) == len(censuses):
            moves = sorted(move for census in alike for move in census.moves)
            places = {batch: (hops, holder) for batch, hops, holder in moves}
            self._settled = places, {batch for census in alike for batch in census.done}
            self._deal_orphans(range(self.count))

    def _deal_orphans(self, batches: range) -> None:
        if not self._settled:
            return
        (places, done), present = self._settled, self._present()
        for batch in batches:
            hops, holder = places.get(batch) or self._first_place(batch)
            if holder in self._gone and batch not in done:
                self._learn([(batch, hops + 1, present[batch // len(self._ranks) % len(present)])])
