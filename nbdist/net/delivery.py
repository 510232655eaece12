"""Ordered, exactly-once delivery over a link that loses, repeats and reorders frames.

Pure: the caller moves the frames and calls `tick` about once a second.
Every payload stays in the backlog until the other side has acknowledged it.
"""

from collections import deque
from typing import NamedTuple

from msgspec import Struct

_ACKNOWLEDGE_AFTER_BYTES = 256 * 1024


class Data(Struct, tag=True):
    number: int
    acknowledged: int


class Sync(Struct, tag=True):
    sent: int
    acknowledged: int
    missing: bool


class Outgoing(NamedTuple):
    header: Data | Sync
    payload: bytes = b""


class Delivery:
    def __init__(self) -> None:
        self.sent = 0
        self.backlog_bytes = 0
        self._backlog: deque[bytes] = deque()
        self._received = 0
        self._unacknowledged_bytes = 0
        self._asked_again = False

    @property
    def acknowledged(self) -> int:
        return self.sent - len(self._backlog)

    @property
    def backlog(self) -> list[bytes]:
        return list(self._backlog)

    def send(self, payload: bytes) -> Outgoing:
        self.sent += 1
        self._backlog.append(payload)
        self.backlog_bytes += len(payload)
        return Outgoing(Data(self.sent, self._received), payload)

    def receive(self, header: Data | Sync, size: int = 0) -> tuple[bool, list[Outgoing]]:
        """Whether to deliver this frame's payload, and the frames to send in answer."""
        while self._backlog and self.acknowledged < header.acknowledged:
            self.backlog_bytes -= len(self._backlog.popleft())
        if isinstance(header, Sync):
            answers = self._replay() if header.missing else []
            return False, answers + (self._ask_again() if header.sent > self._received else [])
        if header.number != self._received + 1:
            return False, self._ask_again() if header.number > self._received else []
        self._received += 1
        self._unacknowledged_bytes += size
        owed = self._unacknowledged_bytes >= _ACKNOWLEDGE_AFTER_BYTES
        return True, [self._sync()] if owed else []

    def tick(self) -> Outgoing:
        self._asked_again = False
        return self._sync()

    def _sync(self, missing: bool = False) -> Outgoing:
        self._unacknowledged_bytes = 0
        return Outgoing(Sync(self.sent, self._received, missing))

    def _ask_again(self) -> list[Outgoing]:
        # Once a tick: every frame behind a lost one reveals the same loss.
        if self._asked_again:
            return []
        self._asked_again = True
        return [self._sync(missing=True)]

    def _replay(self) -> list[Outgoing]:
        numbered = enumerate(self._backlog, self.acknowledged + 1)
        return [Outgoing(Data(number, self._received), payload) for number, payload in numbered]
