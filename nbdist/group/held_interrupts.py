"""Holds KeyboardInterrupt back during steps that Stop must not cut in half."""

import _signal  # type: ignore[import-not-found]  # `signal` adds slow enum conversions.
import threading
from types import FrameType
from typing import Any

_MAIN = threading.main_thread().ident


class _HeldInterrupts:
    """A re-entrant context. Code that waits inside it must poll `pending`.

    The real handler still runs at once; only the exception that it raises is put off.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._handler: Any = None
        self._held: BaseException | None = None

    def __enter__(self) -> None:
        if threading.get_ident() != _MAIN:
            return
        if not self._depth:
            self._held = None
            self._handler = _signal.getsignal(_signal.SIGINT)
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._hold)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != _MAIN:
            return
        self._depth -= 1
        if not self._depth:
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._handler)
            if self._held:
                raise self.take() from None  # type: ignore[misc]

    def _hold(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except BaseException as error:
            self._held = error.with_traceback(None)

    def pending(self) -> bool:
        """Whether the calling thread should give up what it is waiting for."""
        return self._held is not None and threading.get_ident() == _MAIN

    def take(self) -> BaseException | None:
        held, self._held = self._held, None
        return held


held_interrupts = _HeldInterrupts()
