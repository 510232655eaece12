"""The line that ends a shared training: the shares, the gain, and what would raise it. Pure."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nbdist.features.together.accumulation.dealing import RoundWork
from nbdist.wording import counted, format_duration

_SMALL_GAIN = 1.15


@dataclass
class Tally:
    """Of training's batches, or of evaluation's."""

    exchanging: float = 0  # This rank's seconds, waiting included.
    batches: Counter[int] = field(default_factory=Counter)
    _rounds: dict[int, list[RoundWork]] = field(default_factory=lambda: defaultdict(list))

    def count(self, work: Mapping[int, RoundWork]) -> None:
        for rank, it in work.items():
            if it.batches:
                self.batches[rank] += it.batches
                rounds = self._rounds[rank]  # The first, which warms the card up, and all the rest.
                if len(rounds) == 2:
                    rest = rounds.pop()
                    it = RoundWork(rest.batches + it.batches, rest.seconds + it.seconds, 0, 0)
                rounds.append(it)

    def pace(self, rank: int) -> float:
        rounds = self._rounds[rank]
        return rounds[-1].seconds / rounds[-1].batches if rounds else 0

    def saved(self, rank: int) -> float:
        """The seconds that the others' batches would have taken that rank."""
        return self.pace(rank) * (self.batches.total() - self.batches[rank])


class RankTimes(NamedTuple):
    """One rank's."""

    seconds: float
    exchanging: float
    saved: float
    processor: str  # Equal for the ranks that compute on one CPU, or on one card.


def summarize(
    steps: int,
    tally: Tally,
    timings: Mapping[int, RankTimes],
    transfer: float,
    setting: str,
    is_compressed: bool,
) -> str:
    total = tally.batches.total()
    fastest = min(timings, key=lambda rank: tally.pace(rank) or float("inf"))
    seconds, exchanging, saved, processor = timings[fastest]
    gain = (seconds - exchanging + saved) / seconds
    shares = [
        f"rank {rank} took {tally.batches[rank] / total:.0%}"
        for rank in sorted({*timings, *tally.batches})
    ]
    shares[0] += " of the batches"
    line = (
        f"{counted(steps, 'step')} in {format_duration(seconds)}: {', '.join(shares)}. "
        f"Exchanging: {exchanging / seconds:.0%}. {gain:.2f} times rank {fastest} alone."
    )
    if gain >= _SMALL_GAIN and sum(it.processor == processor for it in timings.values()) > 1:
        return f"{line} The true gain may be less: rank {fastest} shared its processor."
    if gain >= _SMALL_GAIN or len(timings) == 1:
        return line
    computing = tally.pace(fastest) * total
    if transfer * steps > 0.2 * computing:
        remedy = slow_link_remedy(setting, is_compressed)
    elif computing < 0.5 * (seconds - exchanging + saved):
        remedy = "Most of the time went to what every rank does: loading, the optimizer and saving."
    elif tally.batches[fastest] > 0.8 * total:
        remedy = (
            f"The others are too slow for a part of each step: raise {setting}, or "
            f"train with `--ranks {fastest}`."
        )
    else:
        remedy = f"The ranks waited for each other: raise {setting}."
    return f"{line} {remedy}"


def slow_link_remedy(setting: str, is_compressed: bool) -> str:
    compress = "" if is_compressed else "start with `%dist_init --compress`, "
    return (
        f"The link is slow for these gradients: {compress}raise {setting}, train "
        "fewer weights, or use a cable."
    )
