"""Checks each client's key. CURVE alone admits anyone who knows the server's."""

from collections import deque
from collections.abc import Callable

import zmq
from zmq.utils import z85

_WAITING_ROOM = 256


class Authenticator:
    """Answers a context's authentication requests (ZAP). For one thread only."""

    def __init__(self, context: zmq.Context) -> None:
        self.socket = context.socket(zmq.ROUTER)
        self.socket.bind("inproc://zeromq.zap.01")
        self._waiting: deque[list[bytes]] = deque(maxlen=_WAITING_ROOM)

    def take_request(self) -> None:
        self._waiting.append(self.socket.recv_multipart())

    def admit(self, is_known: Callable[[bytes], bool], refuse_others: bool = False) -> None:
        """Unless refused, the others wait: ZeroMQ never dials again after a refusal."""
        for request in list(self._waiting):
            route, delimiter, version, number, *_, mechanism, credential = request
            key = z85.encode(credential) if mechanism == b"CURVE" else b""
            if (admitted := key and is_known(key)) or refuse_others:
                self._waiting.remove(request)
                status = b"200" if admitted else b"400"
                answer = [route, delimiter, version, number, status, b"", key, b""]
                self.socket.send_multipart(answer)
