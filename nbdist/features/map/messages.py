"""What a map's notebook, agents and ranks tell each other."""

from msgspec import Struct

from nbdist.packing.layout import Layout
from nbdist.protocol.chunks import Entry
from nbdist.protocol.encoding import Job, Message, Request

FUNCTION = -1  # Travels as the task of this number, when it is the notebook's.


# The notebook to an agent.


class ExpectTasks(Request[None], tag="map.expect_tasks"):
    """Opens a sink for a round's file of tasks."""

    transfer: int
    sweep: str
    file: Entry


class ListResults(Request[dict[str, dict[str, int]]], tag="map.list_results"):
    """Answered with this laptop's sweeps, and the size of each one's files of results."""

    laptop: str


class OpenResults(Request[None], tag="map.open_results"):
    """Opens a file of results, from the offset `start` on, as a source."""

    transfer: int
    sweep: str
    name: str
    start: int


class RemoveTasks(Message, tag="map.remove_tasks"):
    sweep: str
    round: int


class RemoveSweep(Message, tag="map.remove_sweep"):
    sweep: str


# The notebook to a rank.


class HasName(Request[bool], tag="map.has_name"):
    name: str


class MapItems(Job[None], tag="map.run"):
    sweep: str
    round: int
    tasks: int  # How many. A task is one call: an item, or a batch of them.
    name: str  # The function's on the ranks, unless it comes along.
    brings_function: bool
    is_batched: bool
    keep_going: bool


class MapNote(Message, tag="map.note"):
    """Tells `%dist_wait` which sweep a cell belongs to."""

    sweep: str
    round: int


class Halt(Message, tag="map.halt"):
    """Begin no more of this cell's tasks."""

    cell: int


# A rank to the notebook.


class SentTask(Struct, array_like=True):
    items: list[int]
    layout: Layout
    data: bytes  # Empty if it is large. The notebook then has it open as a source.


class GetTasks(Request[list[SentTask]], tag="map.get_tasks"):
    """For tasks that did not go ahead. Answered with as many as make one message."""

    sweep: str
    round: int
    tasks: list[int]
    transfer: int  # For the last of them, if that is large.


class GetUntouched(Request[list[int]], tag="map.get_untouched"):
    """Answered with the tasks of a dead rank's hand that its file does not show as begun."""

    sweep: str
    round: int
    rank: int
    hand: list[int]


# A rank to the other ranks.


class Claim(Struct, tag="claim", array_like=True):
    """Its sender gives up its earlier hand, and is about to begin this one."""

    number: int
    hand: list[int]
    settled: list[int]  # Finished or failed since its last claim.
    passed_on: list[int]  # These ran out of memory on its card.
    pace: float | None  # Its seconds for a task.
    card: int  # In bytes.
    is_last: bool = False
    halts: bool = False  # Nobody is to begin another task.


class Answer(Struct, tag="answer", array_like=True):
    claim: int
    refused: list[int]
    card: int
