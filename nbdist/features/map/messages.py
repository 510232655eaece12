"""The ranks ask for items, and hand in results. A large value travels in parts."""

from msgspec import Struct

from nbdist.packing.layout import Layout
from nbdist.protocol.encoding import Job, Request

FUNCTION = -1  # Travels as the item of this number, when it is the notebook's.


class Parcel(Struct, array_like=True):
    """An item, or its result."""

    item: int
    layout: Layout
    data: bytes  # Empty if it travels in parts.


class HasName(Request[bool], tag="map.has_name"):
    name: str


class MapItems(Job[None], tag="map.run"):
    map: int
    name: str  # The function's on the ranks, unless it comes along.
    function: Parcel | None


class Turn(Request[list[Parcel]], tag="map.turn"):
    """Hands in results, and gives up the rank's other items. Answered with more, or with none."""

    map: int
    results: list[Parcel]
    seconds: float
    is_last: bool = False
    failed: int | None = None  # The item that raised.


class ReadItem(Request[memoryview], tag="map.read_item"):
    map: int
    item: int
    offset: int


class WriteResult(Request[None], tag="map.write_result"):
    map: int
    item: int
    layout: Layout
    offset: int
    data: memoryview
