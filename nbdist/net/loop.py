"""A one-thread event loop over ZeroMQ sockets, which other threads reach through `post`."""

import heapq
import itertools
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import zmq

from nbdist.net.waker import Waker

T = TypeVar("T")
Task = Callable[[], object]

BUG_NOTICE = "nbdist could not handle a message, and carries on. Please report this:"

_log = logging.getLogger("nbdist")
_BATCH = 64  # So that one busy socket cannot starve the others.


def waiting_messages(source: zmq.Socket) -> Iterator[list[zmq.Frame]]:
    """Some of the messages that have already arrived."""
    for _ in range(_BATCH):
        if source.closed:
            return
        try:
            yield source.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return


def fulfil(future: Future[T], task: Callable[[], T]) -> None:
    """Give it the task's result or error, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)


class Loop:
    def __init__(self) -> None:
        self.on_bug: Callable[[str], object] = lambda report: None  # For where no log is read.
        self._reported: set[str] = set()
        self._poller = zmq.Poller()
        self._readers: dict[object, Task] = {}
        self._posted: deque[Task] = deque()
        self._timers: list[tuple[float, int, Task]] = []
        self._timer_order = itertools.count()
        self._waker = Waker()
        self._stopped = False
        self._thread: int | None = None
        self.watch(self._waker.descriptor, self._waker.reset)

    def watch(self, source: zmq.Socket | int, reader: Task) -> None:
        self._readers[source] = reader
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: zmq.Socket) -> None:
        del self._readers[source]
        self._poller.unregister(source)

    def after(self, seconds: float, task: Task) -> None:
        """Safe from any thread."""
        timer = time.monotonic() + seconds, next(self._timer_order), task
        if threading.get_ident() == self._thread:  # Every cell sets timers: spare the wake-ups.
            heapq.heappush(self._timers, timer)
        else:
            self.post(lambda: heapq.heappush(self._timers, timer))

    def every(self, seconds: float, task: Task) -> None:
        def repeat() -> None:
            self.after(seconds, repeat)
            task()

        self.after(seconds, repeat)

    def post(self, task: Task) -> None:
        """Run `task` on the loop's thread. Safe from any thread."""
        self._posted.append(task)
        self._waker.wake()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        """Like `post`, for a task whose result matters."""
        future: Future[T] = Future()
        self.post(lambda: fulfil(future, task))
        return future

    def stop(self) -> None:
        self._stopped = True
        self.post(lambda: None)

    def run(self) -> None:
        self._thread = threading.get_ident()
        while not self._stopped:
            # Windows delivers Ctrl-C only between polls, so never sleep for long.
            pause = min(self._timers[0][0] - time.monotonic(), 1) if self._timers else 1
            for source, _ in self._poller.poll(max(0, round(pause * 1000 + 0.5))):
                if reader := self._readers.get(source):
                    self._survive(reader)
            for _ in range(len(self._posted)):
                self._survive(self._posted.popleft())
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                self._survive(heapq.heappop(self._timers)[2])

    def close(self) -> None:
        self._waker.close()

    def _survive(self, task: Task) -> None:
        # The loop keeps the ranks' variables reachable, so one bad message must not end it.
        try:
            task()
        except Exception as error:
            place = "".join(traceback.format_tb(error.__traceback__))
            if place not in self._reported:  # A timer would repeat it for ever.
                self._reported.add(place)
                report = f"{BUG_NOTICE}\n{traceback.format_exc()}"
                _log.error(report)
                self.post(lambda: self.on_bug(report))
