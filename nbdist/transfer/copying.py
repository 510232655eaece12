"""The one loop that moves bulk data. Whoever runs it sets the pace, and ends it by raising."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.transfer.channel import BlockingChannel, RequestChannel
from nbdist.transfer.ends import Sink, Source
from nbdist.transfer.messages import DropTransfer, ReadChunk, WriteChunk


def new_transfer_id() -> int:
    return secrets.randbits(60)


@contextmanager
def new_transfer(*channels: RequestChannel) -> Iterator[int]:
    """An id. Whatever was opened under it beyond these channels is dropped at the end."""
    transfer = new_transfer_id()
    try:
        yield transfer
    finally:
        for channel in channels:
            channel.send(DropTransfer(transfer))


def copy(
    transfer: int,
    source: Source | RequestChannel,
    sink: Sink | RequestChannel,
    size: int,
    advance: Callable[[int], object] = lambda size: None,
    chunk_bytes: int = CHUNK_BYTES,
) -> None:
    """Each end is here, or is open as `transfer` beyond a channel.

    `advance` is told how many more bytes have arrived, and 0 several times a second meanwhile.
    """
    reading: deque[int] = deque()  # Offsets of the reads in flight.
    writing: deque[int] = deque()  # Sizes of the writes in flight.
    wanted = 0

    def reads() -> Iterator[ReadChunk]:
        offset = 0
        while offset < size:
            reading.append(offset)
            yield ReadChunk(transfer, offset, min(chunk_bytes, size - offset))
            offset = max(offset + chunk_bytes, wanted)

    def writes() -> Iterator[WriteChunk]:
        end = None
        for data in chunks:
            offset = reading.popleft()
            writing.append(len(data))
            yield WriteChunk(transfer, offset, data)
            end = offset + len(data)
        if end != size:  # The sink always sees the end, even of an empty stream or after a gap.
            writing.append(0)
            yield WriteChunk(transfer, size, memoryview(b""))

    with (
        closing(_reader(source).ask_each(reads(), lambda: advance(0))) as chunks,
        closing(_writer(sink).ask_each(writes(), lambda: advance(0))) as answers,
    ):
        for skip_to in answers:
            wanted = skip_to or wanted
            advance(writing.popleft())


def _reader(source: Source | RequestChannel) -> RequestChannel:
    if isinstance(source, RequestChannel):
        return source
    return BlockingChannel(lambda it: source.read(it.offset, it.size))


def _writer(sink: Sink | RequestChannel) -> RequestChannel:
    if isinstance(sink, RequestChannel):
        return sink
    return BlockingChannel(lambda it: sink.write(it.offset, it.data))
