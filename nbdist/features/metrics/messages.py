"""Between a rank and the notebook."""

from collections.abc import Sequence

from msgspec import Struct

from nbdist.protocol.encoding import Request


class Bucket(Struct, frozen=True, array_like=True):
    """Consecutive logged values, summed up."""

    step: float  # Their mean.
    mean: float
    low: float
    high: float
    count: int

    @classmethod
    def joining(cls, spans: Sequence["Bucket"]) -> "Bucket":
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

    spans: list[Bucket]
    count: int
    first: float
    first_step: float
    last: float
    last_step: float
    broke_at: float | None = None  # The step of the first value that was not finite.


class Logged(Request[None], tag="output.logged"):
    """These curves replace the earlier ones. The answer lets the rank send the next."""

    cell: int
    curves: dict[str, Curve]


class GetCurves(Request[dict[str, Curve]], tag="metrics.get_curves"):
    """From a notebook that has restarted since the cell began."""

    cell: int
