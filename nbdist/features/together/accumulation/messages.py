"""What ranks in lockstep send to each other. The mesh's protocol number covers these."""

from msgspec import Struct


class Contribution(Struct, frozen=True, tag="lockstep.contribution"):
    """A rank's part of one round. The next `pieces` messages are its payload."""

    round: int
    origin: int  # Not the sender, if it is passed on for a rank that has gone.
    topic: str  # What its rank is doing, in words for an error.
    value: bytes  # Pickled.
    pieces: int


class Addend(Struct, frozen=True, tag="lockstep.addend"):
    """The next message is a piece of the sender's gradients, for the receiver alone to add up."""

    round: int
    start: int
    stop: int
    kind: str  # A dtype's name.


class Finished(Struct, frozen=True, tag="lockstep.finished"):
    """The sender has all of this round, so nothing of it need be kept for passing on."""

    round: int


class Flushed(Struct, frozen=True, tag="lockstep.flushed"):
    """The sender has passed on all that it holds from these ranks."""

    gone: frozenset[int]


class Leaving(Struct, frozen=True, tag="lockstep.leaving"):
    """The sender was stopped, or raised an error. It contributes nothing more."""


Message = Contribution | Addend | Finished | Flushed | Leaving
