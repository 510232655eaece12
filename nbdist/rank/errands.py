"""The user's code that a rank runs outside a cell: it shows as busy, and Stop reaches it."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from nbdist.errors import NbdistError
from nbdist.group.alone import alone
from nbdist.net.dispatcher import Caller
from nbdist.protocol import messages as m
from nbdist.protocol.encoding import Message
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.children import interrupt_programs
from nbdist.rank.main_thread import MainThread
from nbdist.rank.stop import INSIST_SECONDS, Interrupts

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_WATCH_SECONDS = 0.5
_LEFT_TASK = "an earlier cell's task"


class Errands:
    def __init__(self, link: AgentLink, main: MainThread, interrupts: Interrupts) -> None:
        self.current = ""  # A noun, such as "a widget's callback".
        self._link, self._main, self._interrupts = link, main, interrupts
        self._lock = threading.Lock()  # So that a Stop meant for one errand never hits the next.
        self._count = self._stopped = 0
        self._started = 0.0
        self._given_up: list[range] = []  # Calls that Stop has ended, perhaps before they came.
        self._last_task: asyncio.Task[object] | None = None
        link.dispatcher.serve(m.StopErrand, self._on_stop)
        link.loop.every(_WATCH_SECONDS, self._watch_tasks)

    def serve(self, form: type[M], name: str, work: Callable[[M], object]) -> None:
        """Answer each such message with `work(message)`, run as an errand."""

        def queue(message: M, caller: Caller) -> None:
            errand = partial(self.run, name, partial(work, message), caller.call)
            self._main.post(partial(caller.answer, errand))

        self._link.dispatcher.on(form, queue)

    def run(self, name: str, work: Callable[[], T], call: int = 0) -> T:
        """On the main thread. Stop and `sys.exit` come out as NbdistError."""
        self._interrupts.reset()
        try:
            with self._lock:
                if any(call in calls for calls in self._given_up):
                    raise KeyboardInterrupt
                self._become(name)
            with alone(name), self._interrupts.allowed():
                return work()
        except KeyboardInterrupt:
            raise NbdistError(f"Stop ended {name}.") from None
        except SystemExit as exit:
            raise NbdistError(f"sys.exit({exit.code!r}) ended {name}.") from None
        finally:
            self._interrupts.reset()
            with self._lock:
                self._become("")

    @property
    def was_stopped(self) -> bool:
        """For an errand whose libraries swallow KeyboardInterrupt."""
        return self._stopped == self._count

    def stop(self) -> str:
        """On the listener's thread. Returns the name of what was running, if anything."""
        with self._lock:
            if self.current:
                self._stopped = self._count
                self._interrupts.request()
                self._link.loop.after(INSIST_SECONDS, self._insist)
            return self.current

    def clear_the_way(self) -> None:
        """Like `stop`, but once only for each errand, so that it can tidy up."""
        if not self.was_stopped:
            self.stop()

    def _on_stop(self, stop: m.StopErrand) -> str:
        self._link.send(m.InterruptSeen())
        self._given_up.append(range(*stop.calls))
        return self.stop()

    def _insist(self) -> None:
        with self._lock:
            if self.was_stopped and self._interrupts.went_unheard:
                interrupt_programs(self._started)
                self._interrupts.request()
                self._link.loop.after(INSIST_SECONDS, self._insist)

    def _become(self, name: str) -> None:
        self.current, self._started = name, time.time()
        self._count += 1
        self._link.send(m.Errand(name))

    def _watch_tasks(self) -> None:
        """A task that holds the main thread between cells counts as an errand."""
        with self._lock:
            task = None if self._main.cell else self._main.users_task()
            holds = task is not None and task is self._last_task
            self._last_task = task
            if holds and not self.current:
                self._become(_LEFT_TASK)
            elif not holds and self.current == _LEFT_TASK:
                self._become("")

    def make_way_for_cell(self) -> None:
        """On the main thread, which no task can be holding then."""
        with self._lock:
            self._last_task = None
            if self.current:
                self._become("")
