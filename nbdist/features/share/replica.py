"""One copy of a share as the others reach it: the answer to each of their requests."""

import time
from typing import Any

from nbdist.disk.copying import Pulse
from nbdist.features.share import messages as m
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.receiving import Receiver
from nbdist.transfer.ends import Segments, Sink, Source
from nbdist.transfer.table import Executor, Transfers, at_once


class Replica:
    """An agent's replica keeps its transfers in the agent's table, and any other in its own."""

    def __init__(
        self,
        copy: Copy,
        pulse: Pulse,
        guarded: bool,
        transfers: Transfers | None = None,
        executor: Executor = at_once,
    ) -> None:
        self.copy, self.receiver, self._pulse = copy, Receiver(copy, pulse, guarded), pulse
        self._transfers, self._executor = transfers or Transfers(), executor

    def __call__(self, request: Any, /) -> Any:
        match request:
            case m.Scan(_, amid_writes, at_rest):
                return self.copy.scan(self._pulse, amid_writes, at_rest)
            case m.ListChanges(_, since):
                return self.copy.changes(since, self._pulse)
            case m.ReadClock():
                return time.time_ns()
            case m.MatchBeginnings(_, wants):
                with self.copy.turn(self._pulse):
                    return [self.copy.common_beginning(want, self._pulse) for want in wants]
            case m.Consider(_, versions):
                return self.receiver.consider(versions)
            case m.OfferSpans(_, transfer, spans):
                source = _SpanSource(self.copy, spans, self._pulse)
                return self._transfers.open(transfer, source, self._executor)
            case m.ExpectBeginning(_, transfer, version):
                beginning = self.receiver.expect_beginning(version)
                return self._transfers.open(transfer, beginning, self._executor)
            case m.ExpectSpans(_, transfer, spans):
                sink = _SpanSink(self.receiver, spans)
                return self._transfers.open(transfer, sink, self._executor)
            case m.GetReceipt(_, transfer):
                return self._transfers.get(transfer, _SpanSink).receipt
        return self._transfers.answer(request)

    def close(self) -> None:
        self.receiver.close()
        self.copy.ledger.close()


class _SpanSource(Source):
    def __init__(self, copy: Copy, spans: list[m.Span], pulse: Pulse) -> None:
        self._copy, self._spans, self._pulse = copy, spans, pulse
        self._segments = Segments(span.size for span in spans)

    def read(self, offset: int, size: int) -> memoryview:
        """A file that has shrunk or gone is left off a chunk's end, and is zeros elsewhere."""
        pieces, missing = [], 0
        with self._copy.turn(self._pulse):
            for index, at, length in self._segments.within(offset, size):
                span = self._spans[index]
                if data := self._copy.read(span.version, span.start + at, length):
                    pieces += [bytes(missing), data] if missing else [data]
                missing = 0 if data else missing + length
        return memoryview(b"".join(pieces))


class _SpanSink(Sink):
    def __init__(self, receiver: Receiver, spans: list[m.Span]) -> None:
        self.receipt = m.Receipt()
        self._receiver, self._spans = receiver, spans
        self._segments = Segments(span.size for span in spans)

    def write(self, offset: int, data: memoryview) -> int | None:
        pieces = list(self._segments.split(offset, data))
        self._receiver.write([(self._spans[i], at, piece) for i, at, piece in pieces], self.receipt)
        if pieces and not self._receiver.is_amid_file:  # If it was given up, skip its rest.
            return self._segments.starts[pieces[-1][0] + 1]
        return None

    def close(self) -> None:
        self._receiver.close()
