"""Exactly-once delivery over a link that loses, repeats and reorders frames, at any speed.

Pure: the caller moves the frames, gives the time, and calls `tick` about once a second.

Payloads wait in lanes, and leave in pieces. Only a moment's worth of pieces is ever on its way, so
a slow link is never silent, and a payload in the main lane never waits long for the other lanes.
Each lane keeps its order. The pieces form one stream, which is counted and acknowledged in bytes.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from nbdist.protocol.frames import MAX_FRAME_BYTES, Data, Sync

MAIN_LANE = ""

_ACKNOWLEDGE_AFTER_BYTES = 4 * 1024
_LEAST_WINDOW = 16 * 1024
_MOST_WINDOW = 4 * (2**20 + 1024)  # Four chunks of a transfer, with their headers.
_MOST_PIECE = 128 * 1024  # If a fast link drops to 0.5 Mbit/s, this still crosses in two ticks.
_QUEUE_SECONDS = 0.1  # How much longer than its best a round trip may take.
_MOST_UNFINISHED = 4 * MAX_FRAME_BYTES


class Outgoing(NamedTuple):
    header: Data | Sync
    payload: bytes | memoryview = b""


@dataclass(eq=False, slots=True)
class QueuedPayload:
    """A payload, until all of it has been acknowledged."""

    number: int
    payload: bytes
    lane: str
    cut: int = 0  # So many of its bytes have left.


class _Piece(NamedTuple):
    offset: int  # In the stream.
    queued: QueuedPayload
    data: memoryview
    first: bool
    last: bool
    left_at: float = 0

    @property
    def end(self) -> int:
        return self.offset + len(self.data)

    def before(self, offset: int) -> "_Piece":
        return self._replace(data=self.data[: offset - self.offset], last=False)

    def after(self, offset: int) -> "_Piece":
        return self._replace(offset=offset, data=self.data[offset - self.offset :], first=False)


class _Pace:
    """How many bytes may be on their way: more while they come back soon, fewer once they queue."""

    def __init__(self) -> None:
        self.window = _LEAST_WINDOW
        self.was_full = False  # Since the last tick.
        self._best_trip = math.inf

    def on_acknowledged(self, size: int, trip: float) -> None:
        self._best_trip = min(self._best_trip, trip)
        slack = self._best_trip + _QUEUE_SECONDS - trip
        if slack < 0:  # Gently, as the next round trip still shows the old queue.
            self.window = max(self.window + int(size * slack / trip / 2), _LEAST_WINDOW)
        elif self.was_full:
            self.window = min(self.window + int(size * slack / _QUEUE_SECONDS), _MOST_WINDOW)


class Delivery:
    """One end of the link. It learns of a loss from the offsets, and asks for a repeat."""

    def __init__(self, local: bool = False) -> None:
        """A `local` link cannot turn slow, so its pieces are large: each costs the processor."""
        self._most_piece = _MOST_WINDOW if local else _MOST_PIECE
        self.sent = 0  # Payloads given to `send`.
        self.acknowledged = 0  # The number of the last payload in the main lane that has arrived.
        self.backlog_bytes = 0
        self.main_bytes_waiting = 0
        self.waiting: dict[str, deque[QueuedPayload]] = {}  # By lane, until they have all left.
        self._unacknowledged: dict[int, QueuedPayload] = {}
        self._flying: deque[_Piece] = deque()
        self._to_repeat: deque[_Piece] = deque()
        self._left = self._arrived = 0  # Offsets in our stream.
        self._pace = _Pace()

        self._received = self._owed = 0
        self._unfinished: dict[str, list[memoryview]] = {}
        self._unfinished_bytes = 0
        self._asked_again = False

    @property
    def backlog(self) -> list[bytes]:
        return [queued.payload for queued in self._unacknowledged.values()]

    @property
    def is_behind(self) -> bool:
        """Whether a new payload in the main lane would have to wait for more than a moment."""
        return self.main_bytes_waiting > self._pace.window

    @property
    def main_bytes_arriving(self) -> int:
        """Of a payload that is only partly here."""
        return sum(map(len, self._unfinished.get(MAIN_LANE, ())))

    def send(self, payload: bytes, lane: str = MAIN_LANE) -> None:
        """It leaves through `due`."""
        self.sent += 1
        queued = self._unacknowledged[self.sent] = QueuedPayload(self.sent, payload, lane)
        self.waiting.setdefault(lane, deque()).append(queued)
        self._count(queued, 1)

    def substitute(self, queued: QueuedPayload, payload: bytes) -> None:
        """Deliver `payload` in place of one that is still waiting, wholly or in part."""
        self._count(queued, -1)
        queued.payload, queued.cut = payload, 0
        self._count(queued, 1)

    def due(self, now: float) -> list[Outgoing]:
        """The frames that there is room for. Ask after each `send` and `receive`."""
        frames = []
        while self._to_repeat or self.waiting:
            # The main lane has room of its own, so that Stop need not wait for an acknowledgement.
            spare = _LEAST_WINDOW // 4 if MAIN_LANE in self.waiting else 0
            if self._left - self._arrived >= self._pace.window + spare:
                self._pace.was_full = True
                break
            piece = self._repeat(now) if self._to_repeat else self._cut(now)
            self._flying.append(piece)
            self._left = piece.end
            header = Data(piece.offset, self._received, piece.queued.lane, piece.first, piece.last)
            frames.append(Outgoing(header, piece.data))
        return frames

    def receive(
        self, header: Data | Sync, data: memoryview, now: float
    ) -> tuple[memoryview | None, list[Outgoing]]:
        """The payload that this frame completes, if any, and the frames to send in answer."""
        self._on_acknowledged(header.acknowledged, now)
        if isinstance(header, Sync):
            if header.missing:
                self._rewind()
            return None, self._ask_again() if header.sent > self._received else []
        if header.offset > self._received:
            return None, self._ask_again()
        self._owed += len(data)
        payload = self._take(header, data)
        return payload, [self._sync()] if self._owed >= _ACKNOWLEDGE_AFTER_BYTES else []

    def tick(self) -> Outgoing:
        self._asked_again = False
        if not self._pace.was_full and self._left - self._arrived < _LEAST_WINDOW:
            self._pace = _Pace()  # The link may slow down while it rests.
        self._pace.was_full = False
        return self._sync()

    # Sending.

    @property
    def _piece_bytes(self) -> int:
        return min(self._pace.window // 4, self._most_piece)

    def _count(self, queued: QueuedPayload, sign: int) -> None:
        self.backlog_bytes += sign * len(queued.payload)
        if queued.lane == MAIN_LANE:
            self.main_bytes_waiting += sign * (len(queued.payload) - queued.cut)

    def _cut(self, now: float) -> _Piece:
        lane = MAIN_LANE if MAIN_LANE in self.waiting else next(iter(self.waiting))
        queue = self.waiting.pop(lane)
        queued = queue[0]
        start = queued.cut
        data = memoryview(queued.payload)[start : start + self._piece_bytes]
        queued.cut += len(data)
        if lane == MAIN_LANE:
            self.main_bytes_waiting -= len(data)
        if last := queued.cut == len(queued.payload):
            queue.popleft()
        if queue:
            self.waiting[lane] = queue  # At the back, so that the other lanes take turns.
        return _Piece(self._left, queued, data, start == 0, last, now)

    def _repeat(self, now: float) -> _Piece:
        piece = self._to_repeat.popleft()
        if (end := piece.offset + self._piece_bytes) < piece.end:
            self._to_repeat.appendleft(piece.after(end))
            piece = piece.before(end)
        return piece._replace(left_at=now)

    def _rewind(self) -> None:
        self._to_repeat.extendleft(reversed(self._flying))
        self._flying.clear()
        self._left, self._pace = self._arrived, _Pace()

    def _on_acknowledged(self, offset: int, now: float) -> None:
        if (size := offset - self._arrived) <= 0:
            return
        self._arrived, self._left = offset, max(self._left, offset)
        newest = self._forget(self._flying)
        self._forget(self._to_repeat)
        if newest and size >= _ACKNOWLEDGE_AFTER_BYTES:  # Less is acknowledged at leisure.
            self._pace.on_acknowledged(size, now - newest.left_at)

    def _forget(self, pieces: deque[_Piece]) -> _Piece | None:
        """Drop what has arrived. Returns the last whole piece of that."""
        piece = None
        while pieces and pieces[0].end <= self._arrived:
            piece = pieces.popleft()
            if piece.last:
                self.backlog_bytes -= len(self._unacknowledged.pop(piece.queued.number).payload)
                if piece.queued.lane == MAIN_LANE:
                    self.acknowledged = piece.queued.number
        if pieces and pieces[0].offset < self._arrived:
            pieces[0] = pieces[0].after(self._arrived)
        return piece

    # Receiving.

    def _take(self, header: Data, data: memoryview) -> memoryview | None:
        known = self._received - header.offset  # A repeat may be cut in other places.
        if known >= len(data) or self._unfinished_bytes > _MOST_UNFINISHED:
            return None
        if header.first and not known:  # Anything unfinished in its lane was given up.
            self._drop_unfinished(header.lane)
        data = data[known:]
        self._received += len(data)
        self._unfinished_bytes += len(data)
        self._unfinished.setdefault(header.lane, []).append(data)
        if not header.last:
            return None
        parts = self._drop_unfinished(header.lane)
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def _drop_unfinished(self, lane: str) -> list[memoryview]:
        parts = self._unfinished.pop(lane, [])
        self._unfinished_bytes -= sum(map(len, parts))
        return parts

    def _sync(self, missing: bool = False) -> Outgoing:
        self._owed = 0
        return Outgoing(Sync(self._left, self._received, missing))

    def _ask_again(self) -> list[Outgoing]:
        # Once a tick: every frame behind a lost one reveals the same loss.
        if self._asked_again:
            return []
        self._asked_again = True
        return [self._sync(missing=True)]
