"""Stop: raising KeyboardInterrupt in the user's code, and never in the kernel's."""

import asyncio
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

import psutil

# The agent and the rank may both signal for one Stop.
_ECHO_SECONDS = 0.2


class Interrupts:
    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None  # While a statement of the cell runs.
        self._owed = False  # A Stop has been asked for, and not raised yet.
        self._last_raised = 0.0
        signal.signal(signal.SIGINT, self._on_signal)

    def reset(self) -> None:
        self._task = None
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
        return self._owed and signal.getsignal(signal.SIGINT) == self._on_signal

    def request(self) -> None:
        """From another thread."""
        self._owed = True
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)  # Unlike interrupt_main, this wakes time.sleep.
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_echo = time.monotonic() - self._last_raised < _ECHO_SECONDS
        self._owed = self._task is None and not is_echo
        if self._task is None or is_echo:
            return
        self._last_raised = time.monotonic()
        loop = self._task.get_loop()
        if asyncio.current_task(loop) is self._task:
            raise KeyboardInterrupt
        loop.call_soon_threadsafe(self._task.cancel)  # The cell is in an `await`.


def interrupt_children(started_after: float) -> None:
    """For a cell that waits on a program, as `os.system` does, deaf to Stop meanwhile."""
    rank = psutil.Process()
    for child in rank.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # A loader's workers, forked or spawned, may be needed by later cells.
            command = child.cmdline()
            is_worker = command == rank.cmdline() or "multiprocessing" in str(command)
            if is_worker or child.create_time() < started_after - 1:  # Start times are coarse.
                continue
            if sys.platform == "win32":
                child.kill()
            else:
                child.send_signal(signal.SIGINT)
