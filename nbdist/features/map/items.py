"""Each value is packed by itself, so that it does not matter which items are grouped."""

from typing import Any

from nbdist.features.map.messages import PackedItem
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.transfer.copying import new_transfer_id


def pack_item(item: int, packed: Packed) -> PackedItem:
    """A small value is copied, since the next call may change it."""
    if (size := packed.layout.size) <= CHUNK_BYTES:
        return PackedItem(item, packed.layout, bytes(packed.read(0, size)), 0)
    return PackedItem(item, packed.layout, b"", new_transfer_id())


def unpack_item(entry: PackedItem, large: Arriving | None) -> Any:
    """`large` holds a large value."""
    arriving = large or Arriving(entry.layout)
    arriving.write(0, memoryview(entry.data))
    (value,) = arriving.unpack().values()
    return value
