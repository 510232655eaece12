"""From the notebook to an agent, except `ReloadModules`, which is for its ranks."""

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
