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


class Delivery:
    """One end of a pair."""

    def __init__(self) -> None:
        self.backlog = 0  # Bytes sent and not yet acknowledged.
        self.owed = 0  # Bytes received and not yet acknowledged.
        self.unacknowledged: deque[bytes] = deque()
        self._sent = 0
        self._received = 0

    def numbered(self, message: Message) -> bytes:
        """The frame for a message that must arrive."""
        frame = _encode((self._sent + 1, self._received, message))
        self._sent += 1
        self.unacknowledged.append(frame)
        self.backlog += len(frame)
        self.owed = 0
        return frame

    def unnumbered(self, message: Message | None = None) -> bytes:
        """A frame that may be lost. Without a message it only acknowledges."""
        self.owed = 0
        return _encode((0, self._received, message))

    def accept(self, number: int, acknowledged: int, nbytes: int) -> bool:
        """Whether this frame is the next in order. Any other is a repeat, or will be repeated."""
        while self._sent - len(self.unacknowledged) < acknowledged:
            self.backlog -= len(self.unacknowledged.popleft())
        if number:
            self.owed += nbytes
        if number != self._received + 1:
            return False
        self._received = number
        return True
