"""A loopback TCP relay that a test can stall or cut."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port, address="127.0.0.1"):
        self._target = address, port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.flowing = threading.Event()
        self.flowing.set()
        self.carried = bytearray()
        self.connections = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._target)
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()
                self.connections += [near, far]

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.flowing.wait()
                self.carried += data[: max(0, (1 << 20) - len(self.carried))]
                target.sendall(data)
        _close(source)
        _close(target)

    def cut(self):
        """Close the connections, losing what is in flight. New ones are accepted."""
        while self.connections:
            _close(self.connections.pop())

    def close(self):
        _close(self._listener)
        self.cut()
        self.flowing.set()


def _close(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
