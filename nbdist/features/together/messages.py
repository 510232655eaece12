"""What the ranks write to each other during a pass. The mesh's protocol number covers these."""

from msgspec import Struct

Move = tuple[int, int, int]  # A batch, how often it has changed hands, and who holds it.
Figures = dict[str, list[int | float]]  # By field, a figure for each item that was read.


class Fingerprint(Struct, frozen=True, tag="together.fingerprint"):
    """What must be alike on all ranks before any of them takes a step."""

    model: list[str]  # A line for each weight and buffer.
    frozen: dict[str, int]  # A checksum of each frozen weight.
    changed: list[str]  # The frozen weights that are not as the model's first pass found them.
    scales: Figures  # Of quantized weights.
    loader: str
    subset: int  # A checksum of the indices that a split chose.
    samples: Figures  # Of some of the dataset's items.
    # These may differ. They let every rank say, in the same words, whose state is replaced.
    passes: int
    tensors: int  # One checksum of all weights and buffers.
    rates: str


class BatchUpdate(Struct, frozen=True, tag="together.update"):
    """News of the batches."""

    pace: float  # The sender's seconds per batch; 0 until it has finished one.
    scheduled: int  # Its own steps of the scheduler so far.
    done: list[int]
    moves: list[Move]
    census: list[int] | None = None  # With these ranks gone, the lists hold all that it knows.
    count: int = 0  # The batches that it knows of.
    length: int | None = None  # Of the pass, unless a stream has yet to end.


class Delta(Struct, frozen=True, tag="together.delta"):
    """The sender's change to the next fragment of the weights."""

    steps: int  # Of the optimizer, since it last sent this fragment.
    age: int  # All the steps of its sender's optimizer, in this pass and earlier ones.
    is_last: bool  # It will take no further step.
    packed: bytearray
    # Likewise for weights that were frozen at first: a name, which of its fragments, the change.
    thawed: tuple[tuple[str, int, bytearray], ...] = ()


class PassStats(Struct, frozen=True):
    """A rank's pass, for the closing line."""

    batches: int = 0
    seconds: float = 0
    waited: float = 0
    broke_off: bool = False
    not_finite: str = ""  # The name of a weight or a buffer.
    gone_before: tuple[int, ...] = ()  # As far as it knew when the pass began.


class StateReport(Struct, frozen=True, tag="together.report"):
    """A checksum of each part of the sender's state, at the start or the end of the pass."""

    stage: int
    claim: tuple[int, ...]  # The state of the rank with the greatest is the one to keep.
    stats: PassStats
    gone: list[int]
    checksums: dict[str, int]
    is_settled: bool = False


class StateCopy(Struct, frozen=True, tag="together.copy"):
    """The parts in which the receiver differed, exactly."""

    stage: int
    parts: dict[str, tuple[int, bytes]]  # With their checksums.


class BreakOff(Struct, frozen=True, tag="together.break"):
    """Take no further batch."""


Message = Fingerprint | BatchUpdate | Delta | StateReport | StateCopy | BreakOff
