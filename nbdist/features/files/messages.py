"""From the notebook to an agent, except the last three, which concern its ranks' modules."""

from msgspec import Struct

from nbdist.protocol.chunks import Entry, Listing
from nbdist.protocol.encoding import Message, Request


class ListFiles(Request[Listing], tag="files.list"):
    transfer: int
    path: str


class CompareFiles(Request[list[Entry]], tag="files.compare"):
    """Answered with the entries that are missing there, or differ."""

    transfer: int
    entries: list[Entry]


class WriteFile(Request[None], tag="files.write"):
    """A file's chunks come in order, and its last puts it in place."""

    transfer: int
    entry: Entry
    offset: int
    data: memoryview


class ReadFile(Request[memoryview], tag="files.read"):
    entry: Entry
    offset: int


class DropFiles(Message, tag="files.drop"):
    """Ends every transfer up to this one."""

    transfer: int


class ResetFiles(Message, tag="files.reset"):
    """A new notebook counts its transfers afresh."""


class ReloadModules(Request[list[str]], tag="files.reload"):
    """These files were uploaded. Answered with the names of the modules that were reloaded."""

    paths: list[str]


class ReportModules(Message, tag="files.report"):
    """A new notebook asks for `ModulesInUse`."""


class Source(Struct, array_like=True, frozen=True):
    digest: bytes  # Whatever its line ends.
    modified: float


class ModulesInUse(Message, tag="files.in_use"):
    """From a rank, whenever they change: what it has imported from its working folder, by path."""

    sources: dict[str, Source]
