"""The notebook fetches checkpoints from an agent. A rank says `Saved`, and asks after it."""

from msgspec import Struct

from nbdist.protocol.chunks import Entry
from nbdist.protocol.encoding import Message, Request


class ListCheckpoints(Request[list[str]], tag="checkpoints.list"):
    """Answered with the names that wait in the outbox."""


class Checkpoint(Struct):
    entry: Entry
    saved: float  # By the worker's clock.


class OpenCheckpoint(Request[Checkpoint | None], tag="checkpoints.open"):
    """Opens the newest of that name as a source."""

    transfer: int
    name: str


class OpenUnfinished(Request[None], tag="checkpoints.open_unfinished"):
    """Opens one that a rank is still writing."""

    transfer: int
    file: str


class RemoveCheckpoint(Request[None], tag="checkpoints.remove"):
    """It has been delivered, so the older ones of its name go too."""

    transfer: int


class Saving(Message, tag="checkpoints.saving"):
    """So much of a large one is written, and can be fetched already."""

    name: str
    file: str  # Its name in the outbox.
    size: int
    saved: float = 0  # Set once it is whole.


class Saved(Message, tag="checkpoints.saved"):
    """There is something new in this machine's outbox."""


class Arrival(Struct):
    pending: bool  # Some of this rank's checkpoints are still on their way.
    progress: str = ""
    problems: list[str] = []


class AskArrival(Request[Arrival], tag="checkpoints.ask_arrival"):
    """From a rank: have its checkpoints reached the notebook?"""
