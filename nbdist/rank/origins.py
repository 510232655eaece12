"""Which cell a piece of output belongs to, when threads and tasks outlive their cell."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary


class Origins:
    def __init__(self) -> None:
        self._latest = 0
        self._of_task: ContextVar[int] = ContextVar("nbdist_cell", default=0)
        self._of_thread: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()

    def note_thread(self, thread: threading.Thread) -> None:
        """Call on the thread that starts it."""
        if not thread.name.startswith("nbdist"):
            self._of_thread[thread] = self._inherited()

    def carried(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """For a pool, whose threads serve one cell after another."""
        cell = self._inherited()

        def in_that_cell() -> Any:
            self._of_thread[threading.current_thread()] = cell
            return work()

        return in_that_cell

    def enter(self, cell: int) -> None:
        """Call within the task that runs the cell."""
        self._latest = cell
        self._of_task.set(cell)

    def current(self) -> int:
        return self._inherited() or self._latest

    def lingers(self, cell: int, own_tasks: int) -> bool:
        """Whether something that the cell started may still print."""
        return len(asyncio.all_tasks()) > own_tasks or any(
            self._of_thread.get(thread) == cell for thread in threading.enumerate()
        )

    def _inherited(self) -> int:
        return self._of_task.get() or self._of_thread.get(threading.current_thread(), 0)
