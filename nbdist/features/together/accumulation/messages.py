"""What ranks in lockstep send to each other. The mesh's protocol number covers these."""

from msgspec import Struct


class Contribution(Struct, frozen=True, tag="lockstep.contribution"):
    """A rank's part of one round. If it has a `size`, the next message is that many bytes."""

    round: int
    origin: int  # Not the sender, if it is passed on for a rank that has gone.
    topic: str  # What its rank is doing, in words for an error.
    value: bytes  # Pickled.
    size: int


class Flushed(Struct, frozen=True, tag="lockstep.flushed"):
    """The sender has passed on all that it holds from these ranks."""

    gone: frozenset[int]


class Leaving(Struct, frozen=True, tag="lockstep.leaving"):
    """The sender was stopped, or raised an error. It contributes nothing more."""


Message = Contribution | Flushed | Leaving
