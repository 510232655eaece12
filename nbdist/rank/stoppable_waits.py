"""On Windows no signal ends a wait for a lock. So the main thread's usual waits go in slices."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from nbdist.patches import Patches

_SLICE_SECONDS = 0.1


def install(patches: Patches) -> None:
    patches.wrap("threading:Event.wait", _wait)
    patches.wrap("threading:Thread.join", _join)
    patches.wrap("concurrent.futures:Future.result", _result)
    patches.wrap("concurrent.futures:Future.exception", _result)
    patches.wrap("queue:Queue.get", _get)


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


def _wait(wait: Callable[..., bool], event: threading.Event, timeout: float | None = None) -> bool:
    return any(wait(event, each) for each in _slices(timeout))


def _join(
    join: Callable[..., None], thread: threading.Thread, timeout: float | None = None
) -> None:
    for each in _slices(timeout):
        join(thread, each)
        if not thread.is_alive():
            return


def _result(result: Callable[..., Any], future: Future[Any], timeout: float | None = None) -> Any:
    for each in _slices(timeout):
        try:
            return result(future, each)
        except TimeoutError:
            if future.done():  # The task's own error, or it has just ended.
                break
    return result(future, 0)


def _get(
    get: Callable[..., Any], items: Any, block: bool = True, timeout: float | None = None
) -> Any:
    for each in _slices(timeout) if block else ():
        try:
            return get(items, True, each)
        except queue.Empty:
            continue
    return get(items, False)
