"""From the notebook to all ranks."""

from msgspec import Struct

from nbdist.protocol.encoding import Job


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


class Measure(Job[Measured], tag="bench.measure"):
    pairs: list[tuple[int, int]]
