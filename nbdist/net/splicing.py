"""Joining two TCP connections into one, and how each end of a relayed one announces itself.

An end sends its ticket. The relay answers `WAIT` again and again until the other end has come, then
`GO`. Everything after that is the ends' own.

Each end then opens a lifeline, which carries nothing. A killed process resets a connection that has
unread data, and a firewall may drop that; but its lifeline closes in good order.
"""

import hashlib
import socket
import threading
from contextlib import suppress

TICKET_BYTES = 32
WAIT, GO = b".", b"!"
WAIT_SECONDS = 1  # Between two `WAIT`s, and the longest that anything here takes to notice `ended`.
_READ_BYTES = 256 << 10


def lifeline_ticket(ticket: bytes) -> bytes:
    return hashlib.sha256(ticket).digest()


def splice(one: socket.socket, other: socket.socket, ended: threading.Event) -> None:
    """Copy both ways until either closes or `ended` is set, then set it. The caller closes them."""
    for connection in (one, other):
        connection.settimeout(WAIT_SECONDS)
        with suppress(OSError):  # macOS refuses this on a connection that was reset.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    back = threading.Thread(
        target=_copy, args=(other, one, ended), name="nbdist-splice", daemon=True
    )
    back.start()
    _copy(one, other, ended)
    back.join()


def _copy(source: socket.socket, target: socket.socket, ended: threading.Event) -> None:
    buffer = memoryview(bytearray(_READ_BYTES))
    unsent = buffer[:0]
    with suppress(OSError):
        while not ended.is_set():
            with suppress(TimeoutError):
                unsent = unsent or buffer[: source.recv_into(buffer)]
                if not unsent:
                    break
                unsent = unsent[target.send(unsent) :]
    ended.set()
    for connection in (source, target):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
