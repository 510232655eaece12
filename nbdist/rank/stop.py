"""Stop: raising KeyboardInterrupt in the user's code, and never in the kernel's."""

import asyncio
import contextlib
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType

from nbdist.rank.main_thread import MainThread

INSIST_SECONDS = 0.3  # Between looks at whether a Stop was heard.
# The agent and the rank may both signal for one Stop.
_ECHO_SECONDS = 0.2


class Interrupts:
    def __init__(self, main: MainThread) -> None:
        self._main = main
        self._stopped_tasks: weakref.WeakSet[asyncio.Task[object]] = weakref.WeakSet()
        self._task: asyncio.Task[object] | None = None  # While a statement of the cell runs.
        self._owed = False  # A Stop has been asked for, and not raised yet.
        self._last_raised = 0.0
        signal.signal(signal.SIGINT, self._on_signal)

    def reset(self) -> None:
        self._task = None
        self._stopped_tasks.clear()
        self._owed = False
        self._last_raised = 0.0
        signal.signal(signal.SIGINT, self._on_signal)  # A library may have replaced it.

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Around each statement. A Stop that fell between two of them is raised here."""
        outer = self._task
        try:
            self._task = asyncio.current_task()
            if self._owed:
                self._owed = False
                raise KeyboardInterrupt
            yield
        finally:
            self._task = outer

    @property
    def went_unheard(self) -> bool:
        """A handler of the user's own has heard it, and may take a second as "quit now"."""
        task = self._main.users_task()  # Another may hold the thread once the first has stopped.
        in_the_way = task is not None and task not in self._stopped_tasks
        return (self._owed or in_the_way) and signal.getsignal(signal.SIGINT) == self._on_signal

    def note_unraisable(self, error: BaseException | None) -> bool:
        """Python drops a Stop that lands in a `__del__`, so it is owed again. True if so."""
        was_stop = isinstance(error, KeyboardInterrupt)
        self._owed = self._owed or was_stop
        return was_stop

    def request(self) -> None:
        """From another thread."""
        self._owed = True
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)  # Unlike interrupt_main, this wakes time.sleep.
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_echo = time.monotonic() - self._last_raised < _ECHO_SECONDS
        users_task = self._main.users_task()
        in_users_code = self._task is not None or users_task is not None
        self._owed = not in_users_code and not is_echo
        if not in_users_code or is_echo:
            return
        self._last_raised = time.monotonic()
        if users_task:
            self._stopped_tasks.add(users_task)
        if self._task and asyncio.current_task(loop := self._task.get_loop()) is not self._task:
            loop.call_soon_threadsafe(self._task.cancel)  # The cell is in an `await`.
            if not users_task:
                return
        raise KeyboardInterrupt
