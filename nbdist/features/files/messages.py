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


class ClaimFiles(Request[None], tag="files.claim"):
    """Fails if the upload would replace a file that another notebook is using."""

    origins: dict[str, str]  # By the path on arrival: a hash of the file's path on the laptop.
    changed: list[str]


class ExpectFiles(Request[None], tag="files.expect"):
    """Opens a sink for these files."""

    transfer: int
    entries: list[Entry]
    folder: str = ""  # In place of the working folder.


class OfferFiles(Request[None], tag="files.offer"):
    """Opens a source of these files."""

    transfer: int
    entries: list[Entry]


class ReloadModules(Request[list[str]], tag="files.reload"):
    """These files were uploaded. Answered with the names of the modules that were reloaded."""

    paths: list[str]


class ReportModules(Message, tag="files.report"):
    """A new notebook asks for `ModulesInUse`."""


class ModuleSource(Struct, array_like=True, frozen=True):
    digest: bytes  # Whatever its line ends.
    modified: float


class ModulesInUse(Message, tag="files.in_use"):
    """From a rank, whenever they change: what it has imported from its working folder, by path."""

    sources: dict[str, ModuleSource]
