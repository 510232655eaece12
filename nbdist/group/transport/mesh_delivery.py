"""Exactly-once, ordered delivery between two ranks, over connections that may break.

Pure: frames go in and out as bytes. ZeroMQ drops whatever is in flight when a connection closes,
so each end keeps its frames until they are acknowledged, and repeats them on a new connection.
"""

import msgspec

from nbdist.group.rules.messages import Message
from nbdist.net.delivery import Ledger

_Frame = tuple[int, int, Message | None]  # Number (0: not to be repeated), acknowledgement, body.

_encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(_Frame).decode


class MeshDelivery(Ledger):
    """One end of a pair."""

    def numbered(self, message: Message | None) -> bytes:
        """The frame for a message that must arrive. Without one it asks for an acknowledgement."""
        frame = _encode((self.sent + 1, self.received, message))
        self.keep(frame)
        self.owed = 0
        return frame

    def unnumbered(self, message: Message | None = None) -> bytes:
        """A frame that may be lost. Without a message it only acknowledges."""
        self.owed = 0
        return _encode((0, self.received, message))
