"""Admits only the cluster's ranks to the mesh. CURVE alone admits anyone who knows our key."""

from collections import deque
from collections.abc import Container

import zmq
from zmq.utils import z85

_WAITING_ROOM = 256


class Gate:
    """Answers ZeroMQ's authentication requests (ZAP). For one thread only.

    An unknown key is left waiting until its handshake times out, rather than refused: a peer may
    hear of this rank before this rank hears of it, and ZeroMQ never dials again after a refusal.
    """

    def __init__(self, context: zmq.Context) -> None:
        self.socket = context.socket(zmq.ROUTER)
        self.socket.bind("inproc://zeromq.zap.01")
        self._waiting: deque[list[bytes]] = deque(maxlen=_WAITING_ROOM)

    def take_request(self) -> None:
        self._waiting.append(self.socket.recv_multipart())

    def admit(self, keys: Container[bytes]) -> None:
        for request in [request for request in self._waiting if z85.encode(request[-1]) in keys]:
            self._waiting.remove(request)
            route, delimiter, version, number = request[:4]
            self.socket.send_multipart([route, delimiter, version, number, b"200", b"", b"", b""])
