"""Requests to one copy of a share: an agent's over the link, or a rank's over the group."""

from msgspec import Struct

from nbdist.features.share.rule import Rename, Version
from nbdist.protocol.encoding import Message, Request


class Site(Struct, frozen=True):
    """Where one machine keeps its copy."""

    name: str  # From the working folder.
    folder: str
    ledger: str
    without: tuple[str, ...]  # Folders inside it that are shares of their own.

    def shown(self, path: str) -> str:
        return path if self.name == "." else f"{self.name}/{path}"


class State(Struct):
    copy: str
    serial: int  # Of its latest change.
    notes: list[str]
    renames: list[Rename] = []


class Changes(Struct):
    versions: list[Version]
    until: int  # The serial to ask from next.
    complete: bool


class Want(Struct, array_like=True):
    version: Version
    held: Version | None  # A shorter file that may be its beginning.


class Span(Struct, array_like=True):
    """The part of a file that travels."""

    version: Version
    start: int  # The receiver has what comes before.

    @property
    def size(self) -> int:
        return self.version.size - self.start


class Receipt(Struct):
    wants: list[Want] = []
    changed: int = 0  # Files written or deleted.
    notes: list[str] = []
    problems: dict[str, str] = {}  # By path: why it is not up to date.
    refused: list[str] = []  # Paths that ranks may not change on the laptop.
    waiting: list[str] = []  # Paths that a program has open.
    has_news: bool = False  # The receiver made changes that the others have yet to hear of.


class Open(Request[Site], tag="share.open"):
    share: str
    laptop: str  # The name of the laptop's copy.
    without: tuple[str, ...]
    resumed: bool  # The machine has been at work in it ever since an earlier notebook shared it.
    must_be_ours: bool  # It is on the laptop, where a folder of that name may be the user's own.


class Close(Message, tag="share.close"):
    share: str


class Scan(Request[State], tag="share.scan"):
    share: str
    amid_writes: bool  # A cell may be halfway through a file.
    at_rest: bool = False  # No cell runs or waits, on any machine.


class ListChanges(Request[Changes], tag="share.changes"):
    share: str
    since: int


class ReadClock(Request[int], tag="share.clock"):
    """Answered in nanoseconds."""

    share: str


class Consider(Request[Receipt], tag="share.consider"):
    """Does all that needs no data, and asks for the rest."""

    share: str
    versions: list[Version]


class MatchBeginnings(Request[list[int]], tag="share.match"):
    """Answered with how many bytes of each need not be sent."""

    share: str
    wants: list[Want]


class OfferSpans(Request[None], tag="share.offer"):
    """Opens a source."""

    share: str
    transfer: int
    spans: list[Span]


class ExpectSpans(Request[None], tag="share.expect"):
    """Opens a sink, which puts each file in place as soon as it is whole."""

    share: str
    transfer: int
    spans: list[Span]


class ExpectBeginning(Request[None], tag="share.expect_beginning"):
    """Opens a sink for a file whose digest is not known yet. A span may go on from there."""

    share: str
    transfer: int
    version: Version


class GetReceipt(Request[Receipt], tag="share.receipt"):
    """What came of the files that the sink has taken."""

    share: str
    transfer: int


class Shares(Message, tag="share.shares"):
    """To a rank before a cell: what its barriers keep in step."""

    sites: list[Site]
    machines: list[int]  # By rank: the same number for those that work in one folder.
    on_laptop: bool
    cell: str  # The same for all ranks of the cell, and for no other cell.
    after: int = 0  # The id of the last cell that was sent before it, and that may yet have to run.


class Renamed(Message, tag="share.renamed"):
    """From a rank to those of other machines, just before it renames a file or a folder."""

    share: str
    source: str  # A folder's ends in a slash.
    target: str  # Empty if it is outside the share.


SourceRequest = ListChanges | ReadClock | MatchBeginnings | OfferSpans
CopyRequest = SourceRequest | Scan | Consider | ExpectBeginning | ExpectSpans | GetReceipt
