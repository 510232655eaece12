"""Between the notebook and an agent."""

from nbdist.output.snapshot import Snapshot
from nbdist.protocol.encoding import Message, Request
from nbdist.protocol.messages import CellEnd
from nbdist.protocol.reports import Cell


class Recall(Request[None], tag="replay.recall"):
    """Answered after a `Recalled` for each rank and each kept cell up to this id."""

    last: int


class RecallUnshown(Message, tag="replay.recall_unshown"):
    """Asks for a `Recalled` of each cell that `%dist_wait` may show, so that it shows all of it."""


class Recalled(Message, tag="replay.recalled"):
    """All of a rank's output so far. It travels in order with the output that follows."""

    cell: Cell
    output: Snapshot
    end: CellEnd | None
