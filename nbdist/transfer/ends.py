"""The two ends of a transfer, and how several files or buffers make one stream."""

import bisect
import itertools
from collections.abc import Iterable, Iterator


class End:
    def close(self) -> None:
        """The transfer is over, finished or not."""


class Source(End):
    def read(self, offset: int, size: int) -> memoryview:
        """A short answer leaves a gap in the stream."""
        raise NotImplementedError


class Sink(End):
    def write(self, offset: int, data: memoryview) -> int | None:
        """Chunks come in order. It may return an offset before which it wants no more."""
        raise NotImplementedError


class Segments:
    """Parts of these sizes, laid end to end."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.starts = [0, *itertools.accumulate(sizes)]
        self._next = 0  # The first part that `split` has not finished.

    def within(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Each part in this range: its index, and the offset and the size of its piece."""
        index = bisect.bisect_right(self.starts, offset)
        while size and index < len(self.starts):
            if length := min(size, self.starts[index] - offset):
                yield index - 1, offset - self.starts[index - 1], length
            index, offset, size = index + 1, offset + length, size - length

    def split(self, offset: int, data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        """Like `within`, for chunks that come in order. An empty part gets one empty piece."""
        while self._next + 1 < len(self.starts):
            start, stop = (it - offset for it in self.starts[self._next : self._next + 2])
            if start > len(data):
                return
            if (piece := data[max(start, 0) : max(stop, 0)]) or start == stop:
                yield self._next, max(-start, 0), piece
            if stop > len(data):
                return
            self._next += 1
