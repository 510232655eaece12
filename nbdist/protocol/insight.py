"""The messages behind `--show`, `%dist_timeline`, `%dist_bench` and `nbdist.log`."""

from collections.abc import Sequence

from msgspec import Struct

# The notebook to a rank.


class GetJournal(Struct):
    """Answered with that cell's `Journal`, or None if the rank no longer has it."""

    cell: int


# A rank to the notebook.


class Span(Struct, frozen=True, array_like=True):
    """Consecutive logged values, summed up."""

    step: float  # Their mean.
    mean: float
    low: float
    high: float
    count: int

    @classmethod
    def joining(cls, spans: Sequence["Span"]) -> "Span":
        count = sum(span.count for span in spans)
        return cls(
            sum(span.step * (span.count / count) for span in spans),
            sum(span.mean * (span.count / count) for span in spans),
            min(span.low for span in spans),
            max(span.high for span in spans),
            count,
        )


class Curve(Struct):
    """All that one rank logged under one name in one cell, in a bounded number of spans."""

    spans: list[Span]
    count: int
    first: float
    first_step: float
    last: float
    last_step: float
    broke_at: float | None = None  # The step of the first value that was not finite.


class Logged(Struct):
    """These curves replace the earlier ones. The answer lets the rank send the next."""

    cell: int
    curves: dict[str, Curve]


class PairSpeed(Struct, frozen=True):
    ranks: tuple[int, int]
    round_trip: float
    bytes_per_second: float


class Timing(Struct, frozen=True):
    nbytes: int
    seconds: float


class Measured(Struct):
    """What a rank found in `%dist_bench`."""

    pairs: list[PairSpeed]
    all_reduce: list[Timing]
