"""Wakes a thread out of ZeroMQ's poll, which on Windows can wait only for sockets."""

import socket
from contextlib import suppress


class Waker:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.descriptor = self._reader.fileno()
        self.was_woken = False  # Exact only for users who share a lock. It saves a system call.

    def wake(self) -> None:
        self.was_woken = True
        with suppress(OSError):  # Full means already woken; closed, too late.
            self._writer.send(b"!")

    def reset(self) -> None:
        self.was_woken = False
        with suppress(BlockingIOError):
            self._reader.recv(1 << 16)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
