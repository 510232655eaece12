"""What the guarded group and the notebook tell each other. Plain data, with no torch."""

from typing import Literal

from msgspec import Struct

Transport = Literal["gloo", "zmq", "nccl"]
Outcome = Literal["finished", "raised", "stopped"]
# "fragile": between two passes that belong together, which a failed cell will not complete.
ModelState = Literal["whole", "fragile", "cut forward", "cut backward"]


class Peer(Struct, frozen=True):
    """Where a rank listens for the other ranks. A replaced rank has a new key."""

    rank: int
    host: str
    address: str
    port: int
    key: bytes
    store: tuple[str, int] | None = None  # Where its default store is, for a new rank to share.
    protocol: int = 1  # The mesh's. Release 0.1.0 names none.
    moves: int = 0  # How often its address has changed.


class RelayTicket(Struct, frozen=True):
    """Where a rank reaches the notebook's relay, and what lets it in."""

    address: str
    port: int
    secret: bytes


class Cell(Struct, frozen=True):
    """One run of code on some of the ranks."""

    id: int  # Grows with every cell, across notebook restarts too.
    number: int  # What the user sees, as in "cell 7".
    ranks: tuple[int, ...]
    capture: bool = False  # Keep samples of the tensors, for `--show`.
    together: bool = False  # The ranks run it as one computer.
    background: bool = False
    after: tuple[int, ...] = ()  # The cells that it is queued behind.
    title: str = ""  # What the queue lists it as.
    note: bytes = b""  # A packed message, by which a feature knows its background job again.
    keep_going: bool = False  # Any of its ranks can do the work of all.
    outlasts_loss: bool = False  # It begins without the ranks that are lost while it is queued.


class Wait(Struct, frozen=True):
    """The operation that a rank is blocked in."""

    operation: str
    ranks: tuple[int, ...]  # Those it waits for; none while data is moving.
    where: str  # "cell 7, line 3"
    seconds: float


class ModelUse(Struct, frozen=True):
    """What a cell did with a DDP or FSDP2 model on one rank."""

    key: str  # Equal on all ranks that hold the model.
    holders: int  # How many ranks do.
    trail: int  # A checksum of its passes, in order.
    state: ModelState


class Checksums(Struct, frozen=True):
    weights: str = ""
    optimizers: str = ""  # Of their state, for those that the latest cell stepped.


class Recovery(Struct, frozen=True):
    """How a rank's models stand after their repair."""

    checksums: dict[str, Checksums] = {}  # Of DDP models, by variable.
    problems: tuple[str, ...] = ()


class GroupReport(Struct, frozen=True):
    """How a cell's communication ended on one rank."""

    error: str = ""  # A fault that the cell's code never saw, such as an unmatched async call.
    released: str = ""  # One line, if another rank's fault ended an operation here.
    released_by: tuple[int, ...] = ()
    half_written: tuple[str, ...] = ()  # Tensors that an abandoned transfer may have changed.
    models: tuple[ModelUse, ...] = ()
    left_behind: tuple[int, ...] = ()  # Ranks that a channel of `channels.py` went on without.


class Sample(Struct, frozen=True):
    """The start of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    values: tuple[str, ...]  # The first elements in row-major order, as `repr(item)`.


class Operation(Struct, frozen=True):
    """One collective, send or recv on one rank. Times are that machine's `time.time()`."""

    key: str  # Equal on all ranks that took part in it, and on a send and its recv.
    kind: str  # torch.distributed's name: "all_reduce", "send", ...
    ranks: tuple[int, ...]  # The group's members; for send and recv, (source, destination).
    where: str
    called: float
    matched: float  # When the last rank had arrived.
    done: float
    nbytes: int
    asynchronous: bool = False
    root: int | None = None
    reduction: str = ""
    failed: bool = False
    # Only when captured. Where a tensor is split among the ranks, there is a sample for each part.
    before: tuple[Sample, ...] = ()
    after: tuple[Sample, ...] = ()


class Timeline(Struct, frozen=True):
    """A rank's last cell: totals for all of it, and a bounded list of its operations."""

    started: float
    ended: float
    waiting: float  # Seconds blocked until others arrived.
    transferring: float  # Seconds blocked while data moved.
    count: int
    operations: tuple[Operation, ...]
    blocked: tuple[tuple[float, float, float], ...]  # (from, matched, until) of each listed wait.

    @property
    def computing(self) -> float:
        return self.ended - self.started - self.waiting - self.transferring
