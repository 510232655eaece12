"""On Windows no signal ends a wait for a lock. So the main thread's usual waits go in slices."""

import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

_SLICE_SECONDS = 0.1


def replacements() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    """Each class, the name of a method that waits, and what should take its place."""
    for owner, name, slicer in (
        (threading.Event, "wait", _wait),
        (threading.Thread, "join", _join),
        (Future, "result", _result),
        (Future, "exception", _result),
        (queue.Queue, "get", _get),
    ):
        original = getattr(owner, name)
        yield owner, name, functools.wraps(original)(slicer(original))


def _slices(timeout: float | None) -> Iterator[float | None]:
    """The timeouts of the waits that make up this one."""
    if threading.current_thread() is not threading.main_thread():
        yield timeout
        return
    rest = math.inf if timeout is None else timeout
    deadline = time.monotonic() + rest
    while rest > _SLICE_SECONDS:
        yield _SLICE_SECONDS
        rest = max(deadline - time.monotonic(), 0)
    yield rest


def _wait(original: Callable[..., bool]) -> Callable[..., bool]:
    return lambda self, timeout=None: any(original(self, each) for each in _slices(timeout))


def _join(original: Callable[..., None]) -> Callable[..., None]:
    def join(self: threading.Thread, timeout: float | None = None) -> None:
        for each in _slices(timeout):
            original(self, each)
            if not self.is_alive():
                return

    return join


def _result(original: Callable[..., Any]) -> Callable[..., Any]:
    def result(self: Future[Any], timeout: float | None = None) -> Any:
        for each in _slices(timeout):
            try:
                return original(self, each)
            except TimeoutError:
                if self.done():  # The task's own error, or it has just ended.
                    break
        return original(self, 0)

    return result


def _get(original: Callable[..., Any]) -> Callable[..., Any]:
    def get(self: queue.Queue[Any], block: bool = True, timeout: float | None = None) -> Any:
        for each in _slices(timeout) if block else ():
            try:
                return original(self, True, each)
            except queue.Empty:
                continue
        return original(self, False)

    return get
