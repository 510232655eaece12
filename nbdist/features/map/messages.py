"""The ranks ask for items, and hand in results. A large value travels as a transfer."""

from msgspec import Struct

from nbdist.packing.layout import Layout
from nbdist.protocol.encoding import Job, Request

FUNCTION = -1  # Travels as the item of this number, when it is the notebook's.


class PackedItem(Struct, array_like=True):
    """An item, or its result."""

    item: int
    layout: Layout
    data: bytes  # Empty if it is large.
    transfer: int  # Then the notebook has it open under this id.


class HasName(Request[bool], tag="map.has_name"):
    name: str


class MapItems(Job[None], tag="map.run"):
    map: int
    name: str  # The function's on the ranks, unless it comes along.
    function: PackedItem | None


class Turn(Request[list[PackedItem]], tag="map.turn"):
    """Hands in results, and gives up the rank's other items. Answered with more, or with none."""

    map: int
    results: list[PackedItem]
    seconds: float
    is_last: bool = False
    failed: int | None = None  # The item that raised.


class ExpectResult(Request[None], tag="map.expect_result"):
    """Opens a sink for a large result, which the rank's next turn hands in."""

    map: int
    result: PackedItem
