"""Sending a large file's beginning while the laptop hashes that file, so the link is not idle.

It is only a guess at what the machine will want. A sync uses it if its digest matches.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO

from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share.rule import Version
from nbdist.transfer.channel import BlockingChannel, RequestChannel
from nbdist.transfer.copying import copy, new_transfer

_LARGE_BYTES = 2**26  # A smaller file is hashed before much of it could be sent.
_MOST_FILES = 64  # The machine keeps each one open.


class HeadStart:
    """The machine keeps each beginning until `ending` closes."""

    def __init__(self, share: str, target: RequestChannel, ending: contextlib.ExitStack) -> None:
        self._share, self._target, self._ending, self._files = share, target, ending, 0

    @contextlib.contextmanager
    def while_hashing(self, version: Version, open_file: Callable[[], BinaryIO]) -> Iterator[None]:
        if version.size < _LARGE_BYTES or self._files == _MOST_FILES:
            yield
            return
        if not self._files:
            self._ending.callback(self._await_drops)
        self._files += 1
        transfer, hashed = self._ending.enter_context(new_transfer(self._target)), threading.Event()

        def check(_: int = 0) -> None:
            if hashed.is_set():
                raise NbdistError("The sync sends the rest.")

        def send() -> None:
            source = BlockingChannel(lambda it: memoryview(file.read(it.size)))
            with contextlib.suppress(NbdistError, OSError):  # The sync reports what is wrong.
                self._target.ask(m.ExpectBeginning(self._share, transfer, version), check)
                copy(transfer, source, self._target, version.size, check)

        with open_file() as file:
            (thread := threading.Thread(target=send, name="nbdist-share", daemon=True)).start()
            try:
                yield
            finally:
                hashed.set()
                thread.join()

    def _await_drops(self) -> None:
        """The machine answers in order, so the next cell finds no draft that went unused."""
        with contextlib.suppress(NbdistError):
            self._target.ask(m.ReadClock(self._share))
