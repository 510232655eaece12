"""Who takes which of a step's batches. Pure: all ranks feed it alike, so all reach one deal."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import NamedTuple

_TRIALS = 2  # Single batches by which a rank is timed. The first also warms its card up.
_RETRIAL_SHARE = 0.01  # Of the time, for asking whether a rank without batches is still slow.
_WORTHWHILE = 0.99
_NOISE = 1.04


class RoundWork(NamedTuple):
    """What a rank did in one round."""

    batches: int
    seconds: float
    bytes: int  # Of its gradients, or of its results.
    seconds_per_byte: float  # Of what it received.


class StepDealer:
    def __init__(self) -> None:
        self.transfer = 0.0  # Seconds for one rank's gradients or results to reach another.
        self._transfer_per_batch = 0.0
        self._paces: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._rates: deque[float] = deque(maxlen=5)
        self._rounds: Counter[int] = Counter()
        self._idle: dict[int, float] = defaultdict(float)
        self._ranks: Sequence[int] = ()  # Of the last deal.
        self._last: dict[int, list[int]] = {}
        self._too_large: dict[int, int] = {}  # The smallest batch that did not fit each card.

    def pace(self, rank: int) -> float:
        """Seconds for a batch. 0 until it has taken one."""
        return median(self._paces[rank] or [0])

    def learn(self, work: Mapping[int, RoundWork]) -> None:
        busy = {rank: it for rank, it in work.items() if it.batches}
        for rank, it in busy.items():
            if self._rounds[rank] < _TRIALS or self._is_due_for_retrial(rank):
                self._paces[rank].clear()
            self._paces[rank].append(it.seconds / it.batches)
            self._rounds[rank] += 1
        longest = max(it.seconds for it in work.values())
        for rank in work:
            self._idle[rank] = 0 if rank in busy else self._idle[rank] + longest
        if rates := [it.seconds_per_byte for it in work.values() if it.seconds_per_byte]:
            self._rates.append(median(rates))
        if busy and self._rates:
            rate = median(self._rates)
            self.transfer = rate * max(it.bytes for it in busy.values())
            self._transfer_per_batch = rate * max(it.bytes / it.batches for it in busy.values())

    def did_not_fit(self, rank: int, size: int) -> None:
        self._too_large[rank] = min(size, self._too_large.get(rank, size))

    def is_quicker_alone(self, ranks: Collection[int]) -> bool:
        """Whether every rank computes a batch's result sooner than it could receive it."""
        return all(0 < self.pace(rank) < self._transfer_per_batch for rank in ranks)

    def deal(
        self, sizes: Mapping[int, int], ranks: Sequence[int], failed: Collection[tuple[int, int]]
    ) -> dict[int, list[int]]:
        """Each rank's batches. While ranks are being timed, some are left for another round.

        `sizes` is by batch. `failed` has a rank and a batch that did not fit it, never every rank.
        """
        self._ranks, able = ranks, {}
        for batch, size in sizes.items():
            untried = [rank for rank in ranks if (rank, batch) not in failed]
            able[batch] = [r for r in untried if size < self._too_large.get(r, size + 1)] or untried
        by_trials = sorted(ranks, key=lambda rank: min(self._rounds[rank], _TRIALS))
        trial = _one_each(by_trials, able)
        if any(self._rounds[rank] < _TRIALS for rank in trial):
            hands = trial
        else:
            retrial = _one_each([rank for rank in ranks if self._is_due_for_retrial(rank)], able)
            fastest = sorted(ranks, key=self.pace)
            hands = self._fill(retrial, fastest, able) or {}
            for count in range(len(ranks) - 1, 0, -1):
                fewer = self._fill(retrial, fastest[:count], able)
                if fewer and self._seconds(hands) > _WORTHWHILE * self._seconds(fewer):
                    hands = fewer
            if not retrial:
                hands = self._last = self._steady(hands, able)
        if all(len(it) == len(ranks) for it in able.values()):  # In runs, so BatchNorm sends less.
            batches = iter(sorted(sizes))
            hands = {rank: [next(batches) for _ in hands[rank]] for rank in sorted(hands)}
        return {rank: sorted(hands.get(rank, ())) for rank in ranks}

    def owners(self, hands: Mapping[int, Sequence[int]]) -> list[int]:
        """The ranks that add up the gradients. The others have time to spare for the sending."""
        plans = self._plans(hands)
        return sorted(min(plans, key=lambda owners: (plans[owners], -len(owners))))

    def _steady(
        self, hands: dict[int, list[int]], able: Mapping[int, list[int]]
    ) -> dict[int, list[int]]:
        """The last deal, if it is about as good. A rank with time to spare begins its step late."""
        last = {batch: rank for rank, hand in self._last.items() for batch in hand}
        fits = last.keys() == able.keys() and all(last[it] in able[it] for it in last)
        is_kept = fits and self._seconds(self._last) <= _NOISE * self._seconds(hands)
        return self._last if is_kept else hands

    def _is_due_for_retrial(self, rank: int) -> bool:
        return 0 < self.pace(rank) <= _RETRIAL_SHARE * self._idle[rank]

    def _fill(
        self, begun: Mapping[int, list[int]], ranks: Sequence[int], able: Mapping[int, list[int]]
    ) -> dict[int, list[int]] | None:
        """Each batch goes to the rank that would finish it first. None if one fits none."""
        hands = {rank: list(begun.get(rank, ())) for rank in (*ranks, *begun)}
        taken = {batch for hand in begun.values() for batch in hand}
        for batch in sorted(able.keys() - taken, key=lambda batch: len(able[batch])):
            if not (takers := [rank for rank in ranks if rank in able[batch]]):
                return None
            hands[min(takers, key=lambda r: (len(hands[r]) + 1) * self.pace(r))].append(batch)
        return hands

    def _seconds(self, hands: Mapping[int, Sequence[int]]) -> float:
        return min(self._plans(hands).values())

    def _plans(self, hands: Mapping[int, Sequence[int]]) -> dict[tuple[int, ...], float]:
        """The seconds of a step in the long run, for each choice of the busiest ranks as owners."""
        loads = {rank: len(hands.get(rank, ())) * self.pace(rank) for rank in self._ranks}
        order = sorted(loads, key=lambda rank: (-loads[rank], not hands.get(rank)))
        busy, plans = sum(map(bool, hands.values())), {}
        for count in range(1, max(busy, 1) + 1):
            swap = self.transfer * (count - 1) / count  # Of the slices, and again of their sums.
            ready = loads[order[0]] + swap
            if spare := order[count:]:  # They get the sums late, and then compute and send.
                late = self.transfer * max(len(spare) / count, 1)
                sending = self.transfer * max((busy - count) / count, busy > count)
                ready = max(ready, late + loads[spare[0]] + sending)
            plans[tuple(order[:count])] = ready + swap
        return plans


def _one_each(ranks: Sequence[int], able: Mapping[int, list[int]]) -> dict[int, list[int]]:
    hands: dict[int, list[int]] = {}
    left = list(able)
    for rank in ranks:
        if (batch := next((it for it in left if rank in able[it]), None)) is not None:
            left.remove(batch)
            hands[rank] = [batch]
    return hands
