"""Ordered, exactly-once delivery over a link that loses, repeats and reorders frames.

Pure: the caller moves the frames and calls `tick` about once a second.
Every payload stays in the backlog until the other side has acknowledged it.
"""

from collections import deque
from typing import NamedTuple

from nbdist.protocol.frames import Data, Sync

_ACKNOWLEDGE_AFTER_BYTES = 256 * 1024


class Outgoing(NamedTuple):
    header: Data | Sync
    payload: bytes = b""


class Ledger:
    """The count of what each side has sent and heard. The link and the mesh both keep one."""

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

    def keep(self, data: bytes) -> None:
        self.sent += 1
        self._backlog.append(data)
        self.backlog_bytes += len(data)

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


class Delivery(Ledger):
    """One end of the link. It learns of a loss from the numbers, and asks for a repeat."""

    _asked_again = False

    def send(self, payload: bytes) -> Outgoing:
        self.keep(payload)
        return Outgoing(Data(self.sent, self.received), payload)

    def receive(self, header: Data | Sync, size: int = 0) -> tuple[bool, list[Outgoing]]:
        """Whether to deliver this frame's payload, and the frames to send in answer."""
        if isinstance(header, Sync):
            self.accept(0, header.acknowledged, 0)
            answers = self._replay() if header.missing else []
            return False, answers + (self._ask_again() if header.sent > self.received else [])
        if not self.accept(header.number, header.acknowledged, size):
            return False, self._ask_again() if header.number > self.received else []
        return True, [self._sync()] if self.owed >= _ACKNOWLEDGE_AFTER_BYTES else []

    def tick(self) -> Outgoing:
        self._asked_again = False
        return self._sync()

    def _sync(self, missing: bool = False) -> Outgoing:
        self.owed = 0
        return Outgoing(Sync(self.sent, self.received, missing))

    def _ask_again(self) -> list[Outgoing]:
        # Once a tick: every frame behind a lost one reveals the same loss.
        if self._asked_again:
            return []
        self._asked_again = True
        return [self._sync(missing=True)]

    def _replay(self) -> list[Outgoing]:
        numbered = enumerate(self._backlog, self.acknowledged + 1)
        return [Outgoing(Data(number, self.received), payload) for number, payload in numbered]
