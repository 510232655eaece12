"""Exactly-once, ordered delivery between two ranks, over connections that may break.

Pure: frames go in and out as bytes. ZeroMQ drops whatever is in flight when a connection closes,
so each end keeps its frames until they are acknowledged, and repeats them on a new connection.
"""

from collections import deque

import msgspec

from nbdist.group.rules.messages import Message

_Frame = tuple[int, int, Message | None]  # Number (0: not to be repeated), acknowledgement, body.

_encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(_Frame).decode


class MeshDelivery:
    """One end of a pair. It counts the frames that it has sent and heard."""

    def __init__(self) -> None:
        self.sent = self.received = self.backlog_bytes = 0
        self.owed = 0  # Bytes received and not yet acknowledged.
        self._backlog: deque[bytes] = deque()

    @property
    def acknowledged(self) -> int:
        return self.sent - len(self._backlog)

    @property
    def backlog(self) -> list[bytes]:
        return list(self._backlog)

    def accept(self, number: int, acknowledged: int, size: int) -> bool:
        """Whether this frame is the next in order. Number 0 only acknowledges."""
        while self._backlog and self.sent - len(self._backlog) < acknowledged:
            self.backlog_bytes -= len(self._backlog.popleft())
        if number:
            self.owed += size
        if number != self.received + 1:
            return False
        self.received = number
        return True

    def numbered(self, message: Message | None) -> bytes:
        """The frame for a message that must arrive. Without one it asks for an acknowledgement."""
        frame = _encode((self.sent + 1, self.received, message))
        self.sent += 1
        self._backlog.append(frame)
        self.backlog_bytes += len(frame)
        self.owed = 0
        return frame

    def unnumbered(self, message: Message | None = None) -> bytes:
        """A frame that may be lost. Without a message it only acknowledges."""
        self.owed = 0
        return _encode((0, self.received, message))
