"""Each value is packed by itself, so that it does not matter which items are grouped."""

from typing import Any

from nbdist.features.map.messages import Parcel
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES


def parcel_of(item: int, packed: Packed) -> Parcel:
    """A small value is copied, since the next call may change it."""
    is_small = packed.layout.size <= CHUNK_BYTES
    return Parcel(item, packed.layout, bytes(packed.read(0)) if is_small else b"")


def open_parcel(parcel: Parcel, parts: Arriving | None) -> Any:
    """`parts` holds a large value."""
    arriving = parts or Arriving(parcel.layout)
    arriving.write(0, memoryview(parcel.data))
    (value,) = arriving.unpack().values()
    return value
