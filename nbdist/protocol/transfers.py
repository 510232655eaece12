"""The messages that move values, files and checkpoints.

The notebook drives every transfer, in both directions, so it alone decides how much is in flight.
"""

from msgspec import Struct

CHUNK_BYTES = 2**20

# Values: the notebook to a rank.


class Layout(Struct):
    """How a packed value's bytes divide: its pickle, its tensor table, then these."""

    pickle: int
    table: int
    buffers: list[int]
    storages: list[int]
    code: str  # A function that travels as bytecode, if there is one.
    python: str

    @property
    def size(self) -> int:
        return self.pickle + self.table + sum(self.buffers) + sum(self.storages)


class ExpectValue(Struct):
    transfer: int
    layout: Layout
    copies: int  # How many of this machine's ranks receive as much.


class WriteValue(Struct):
    transfer: int
    offset: int
    data: memoryview


class UnpackValue(Struct):
    transfer: int


class AssignValue(Struct):
    """Sent once every rank has unpacked, so that all of them change or none does."""

    transfer: int


class PackValue(Struct):
    """Answered with a `Layout`."""

    transfer: int
    name: str


class ReadValue(Struct):
    """Answered with the chunk at that offset."""

    transfer: int
    offset: int


class DropValue(Struct):
    transfer: int | None  # None drops all that an earlier notebook left.


class ReloadModules(Struct):
    """These files were uploaded. Answered with the names of the modules that were reloaded."""

    paths: list[str]


# Files: the notebook to an agent.


class Entry(Struct, array_like=True, frozen=True):
    path: str  # From the working folder, with forward slashes, spelled as its sender has it.
    size: int
    digest: bytes
    executable: bool = False


class Listing(Struct):
    entries: list[Entry]
    ignored: list[str]  # The first few paths that a .gitignore left out.


class ListFiles(Struct):
    """Answered with a `Listing`."""

    transfer: int
    path: str


class CompareFiles(Struct):
    """Answered with the entries that are missing there, or differ."""

    transfer: int
    entries: list[Entry]


class WriteFile(Struct):
    """A file's chunks come in order, and its last puts it in place."""

    transfer: int
    entry: Entry
    offset: int
    data: memoryview


class ReadFile(Struct):
    """Answered with the chunk at that offset."""

    entry: Entry
    offset: int


class DropFiles(Struct):
    """Ends every transfer up to this one."""

    transfer: int


class ResetFiles(Struct):
    """A new notebook counts its transfers afresh."""


# Checkpoints: the notebook to an agent.


class ListCheckpoints(Struct):
    """Answered with the names that wait in the outbox."""


class Checkpoint(Struct):
    entry: Entry
    saved: float  # By the worker's clock.


class OpenCheckpoint(Struct):
    """Answered with the newest `Checkpoint` of that name, or None."""

    name: str


class ReadCheckpoint(Struct):
    """Answered with the open checkpoint's chunk at that offset."""

    offset: int


class CloseCheckpoint(Struct):
    delivered: bool


# Checkpoints: a rank to the notebook.


class Saved(Struct):
    """There is something new in this machine's outbox."""


class AskArrival(Struct):
    """Answered with an `Arrival`."""


class Arrival(Struct):
    pending: bool  # Some of this rank's checkpoints are still on their way.
    progress: str = ""
    problems: list[str] = []
