"""The relay: a port on which pairs of ticket holders are joined, byte for byte.

It has threads and sockets of its own, so a tensor never queues ahead of Stop.
"""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from nbdist.net.splicing import GO, TICKET_BYTES, WAIT, WAIT_SECONDS, lifeline_ticket, splice
from nbdist.protocol.reports import Peer

_TICKET_SECONDS = 5
_LAST_WORDS_SECONDS = 2  # For what an end sent before its lifeline closed.
_MOST_STRANGERS = 128  # Connections that have yet to show a ticket.


@dataclass(eq=False)
class _End:
    own: Peer
    other: Peer
    connection: socket.socket
    lifeline: bytes  # The ticket for that, until it is used.
    ended: threading.Event = field(default_factory=threading.Event)
    has_partner: threading.Event = field(default_factory=threading.Event)
    partner: "_End | None" = None

    @property
    def keys(self) -> tuple[bytes, bytes]:
        return self.own.key, self.other.key


class RelayServer:
    def __init__(
        self, address: str, on_joined: Callable[[Peer, Peer, threading.Event], None]
    ) -> None:
        """`on_joined` is given each pair, and an event that is set when they part."""
        self._on_joined = on_joined
        self._listener = socket.create_server((address, 0))
        self._listener.settimeout(WAIT_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._tickets: dict[tuple[int, int], tuple[bytes, Peer, Peer]] = {}  # By the two ranks.
        self._ends: dict[tuple[bytes, bytes], _End] = {}
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self._is_closed = False
        threading.Thread(target=self._accept, name="nbdist-relay", daemon=True).start()

    def issue(self, own: Peer, other: Peer) -> bytes:
        """A secret that lets one connection in, once. It voids the pair's earlier one."""
        secret = secrets.token_bytes(TICKET_BYTES)
        with self._lock:
            self._tickets[own.rank, other.rank] = secret, own, other
        return secret

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._tickets.clear()
            for end in self._ends.values():
                end.ended.set()

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                with suppress(OSError):
                    connection, _ = self._listener.accept()
                    if not self._strangers.acquire(blocking=False):
                        connection.close()
                        continue
                    threading.Thread(
                        target=self._serve, args=(connection,), name="nbdist-relay", daemon=True
                    ).start()

    def _serve(self, connection: socket.socket) -> None:
        shown = _read_ticket(connection)
        self._strangers.release()
        if (end := self._admit(connection, shown)) is None:
            with connection:
                self._watch_if_lifeline(connection, shown)
        elif not self._hand_over(end):
            with suppress(OSError):
                self._carry(end)
            self._dismiss(end)

    def _admit(self, connection: socket.socket, shown: bytes) -> _End | None:
        with self._lock:
            for ranks, (secret, own, other) in self._tickets.items():
                if secrets.compare_digest(secret, shown):
                    del self._tickets[ranks]
                    return _End(own, other, connection, lifeline_ticket(secret))
        return None

    def _watch_if_lifeline(self, connection: socket.socket, shown: bytes) -> None:
        with self._lock:
            owners = [
                end
                for end in self._ends.values()
                if end.lifeline and secrets.compare_digest(end.lifeline, shown)
            ]
            if not owners:
                return
            owners[0].lifeline, ended = b"", owners[0].ended
        connection.settimeout(WAIT_SECONDS)
        with suppress(OSError):
            while not ended.is_set():
                with suppress(TimeoutError):
                    connection.recv(1)
                    break
        ended.wait(_LAST_WORDS_SECONDS)
        ended.set()

    def _hand_over(self, end: _End) -> bool:
        """Whether its partner was waiting. That one's thread then serves both."""
        with self._lock:
            if former := self._ends.get(end.keys):
                former.ended.set()  # Its rank gave it up, perhaps where no packet could say so.
            self._ends[end.keys] = end
            if self._is_closed:
                end.ended.set()
            waiting = self._ends.get(end.keys[::-1])
            if not waiting or waiting.partner or waiting.ended.is_set():
                return False
            end.partner, waiting.partner, end.ended = waiting, end, waiting.ended
            waiting.has_partner.set()
            return True

    def _carry(self, end: _End) -> None:
        while not end.partner and not end.ended.is_set():
            end.connection.sendall(WAIT)
            end.has_partner.wait(WAIT_SECONDS)
        if end.partner:
            self._on_joined(end.own, end.other, end.ended)
            end.connection.sendall(GO)
            end.partner.connection.sendall(GO)
            splice(end.connection, end.partner.connection, end.ended)

    def _dismiss(self, end: _End) -> None:
        with self._lock:
            end.ended.set()
            for each in filter(None, (end, end.partner)):
                each.connection.close()
                if self._ends.get(each.keys) is each:
                    del self._ends[each.keys]


def _read_ticket(connection: socket.socket) -> bytes:
    connection.settimeout(_TICKET_SECONDS)
    shown = b""
    with suppress(OSError):
        while len(shown) < TICKET_BYTES and (more := connection.recv(TICKET_BYTES - len(shown))):
            shown += more
    return shown
