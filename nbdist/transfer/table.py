"""A process's open transfers, and its answers to those who read, write and drop them."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from nbdist.disk.copying import Pulse
from nbdist.errors import NbdistError
from nbdist.net.dispatcher import Caller, Dispatcher
from nbdist.transfer.ends import End, Sink, Source
from nbdist.transfer.messages import DropTransfer, ReadChunk, TransferMessage, WriteChunk

E = TypeVar("E", bound=End)

Executor = Callable[[Callable[[], None]], object]  # Runs tasks in order, on some thread.

_STOPPED = "The transfer was stopped."


def at_once(task: Callable[[], None]) -> None:
    task()


class Transfers:
    """For any thread."""

    def __init__(self, dispatcher: Dispatcher | None = None) -> None:
        self._open: dict[int, tuple[End, Executor]] = {}
        self._dropped: deque[int] = deque(maxlen=256)  # A drop may come while one is being opened.
        self._resets = 0
        self._lock = threading.Lock()
        if dispatcher:
            dispatcher.on(ReadChunk, self._queue)
            dispatcher.on(WriteChunk, self._queue)
            dispatcher.serve(DropTransfer, self.answer)

    def open(self, transfer: int, end: End, executor: Executor = at_once) -> None:
        """An end that waits for a disk needs an `executor`, to keep it off the I/O thread."""
        with self._lock:
            if transfer not in self._dropped:
                self._open[transfer] = end, executor
                return
        end.close()
        raise NbdistError(_STOPPED)

    def get(self, transfer: int, kind: type[E]) -> E:
        end, _ = self._open.get(transfer, (None, None))
        if isinstance(end, kind):
            return end
        if transfer in self._dropped:
            raise NbdistError(_STOPPED)
        raise NbdistError("it was restarted during the transfer: run that again.")

    def pulse(self, transfer: int) -> Pulse:
        """For long work on a transfer's behalf, open or not: it raises once that is dropped."""
        resets = self._resets

        def check() -> None:
            if self._resets != resets or transfer in self._dropped:
                raise NbdistError(_STOPPED)

        return check

    def drop(self, transfer: int) -> None:
        with self._lock:
            self._dropped.append(transfer)
            end, executor = self._open.pop(transfer, (End(), at_once))
        executor(end.close)

    def reset(self) -> None:
        """Drop them all, as the notebook that opened them is gone."""
        self._resets += 1
        for transfer in list(self._open):
            self.drop(transfer)

    def answer(self, message: TransferMessage) -> memoryview | int | None:
        match message:
            case ReadChunk(transfer, offset, size):
                return self.get(transfer, Source).read(offset, size)
            case WriteChunk(transfer, offset, data):
                return self.get(transfer, Sink).write(offset, data)
        self.drop(message.transfer)
        return None

    def _queue(self, request: ReadChunk | WriteChunk, caller: Caller) -> None:
        _, executor = self._open.get(request.transfer, (None, at_once))
        executor(lambda: caller.answer(lambda: self.answer(request)))
