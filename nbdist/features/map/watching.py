"""What the notebook does while it follows a round. The ranks need none of it to go on."""

import math
import time
from collections import deque
from collections.abc import Callable

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.runs import Run
from nbdist.features.map import messages as m
from nbdist.features.map.collecting import Collector
from nbdist.features.map.sweep import Sweep
from nbdist.features.map.tasks import Tasks
from nbdist.net.dispatcher import Caller
from nbdist.protocol.messages import Interrupt

_READ_SECONDS = 0.2
_RETURN_SECONDS = 10  # After the laptop wakes, one machine may be back so long before another.


class RoundWatcher:
    """All but `post` is for the thread that follows the run, where the user's code may run."""

    def __init__(
        self,
        host: ClusterHost,
        collector: Collector,
        sweep: Sweep,
        round_number: int,
        show_progress: Callable[[int], None],
        tasks: Tasks | None = None,
    ) -> None:
        self.run: Run | None = None
        self.sweep, self.round = sweep, round_number
        self._host, self._collector, self._tasks = host, collector, tasks
        self._show_progress = show_progress
        self._requests: deque[tuple[m.GetTasks, Caller]] = deque()
        self._transfers: dict[int, int] = {}  # Each rank's latest.
        self._next_read = time.monotonic() + _READ_SECONDS
        self._patience_ends = math.inf
        self._is_halted = False
        self._called_off: set[int] = set()

    def post(self, request: m.GetTasks, caller: Caller) -> None:
        self._requests.append((request, caller))
        if self.run:
            self.run.bell.put(None)

    def attend(self, run: Run) -> bool:
        """Whether to wait no more for ranks that are out of reach."""
        self.run, sweep = run, self.sweep
        while self._requests:
            self._answer(*self._requests.popleft())
        if time.monotonic() >= self._next_read and not run.done:
            self._collector.ring()
            sweep.read()
            self._show_progress(len(sweep.results))
            self._next_read = time.monotonic() + _READ_SECONDS
        # In the background, the ranks do the same whether or not the notebook sees a crash.
        deaths = [] if run.cell.background else list(run.execution.deaths.values())
        has_failed = sweep.failures or any(death.crashed for death in deaths)
        is_over = sweep.is_complete or (has_failed and not sweep.ticket.keep_going)
        if is_over and not self._is_halted:
            self._is_halted = True
            self._host.messenger.send(run.execution.running, m.Halt(run.cell.id))
        if sweep.is_complete and self._tasks:
            self._call_off_doubles(run)
        # A rank ends well only when no task is left, so an absent one has nothing but results.
        if any(not end.fault for end in list(run.execution.ends.values())):
            self._patience_ends = min(self._patience_ends, time.monotonic() + _RETURN_SECONDS)
        return self._is_halted or run.stopping or time.monotonic() > self._patience_ends

    def close(self) -> None:
        for transfer in self._transfers.values():
            self._host.transfers.drop(transfer)
        while self._requests:
            refuse(self._requests.popleft()[1])

    def _answer(self, request: m.GetTasks, caller: Caller) -> None:
        def pack(tasks: Tasks) -> list[m.SentTask]:
            sent, large = tasks.for_request(request.tasks)
            if large:
                self._transfers[caller.rank] = request.transfer
                self._host.transfers.open(request.transfer, large)
            return sent

        if tasks := self._tasks:
            caller.answer(lambda: pack(tasks))
        else:
            refuse(caller)

    def _call_off_doubles(self, run: Run) -> None:
        """A rank that was silent may be at an item that another has finished, or the reverse."""
        busy = {it for it in run.execution.running if self.sweep.running.get((self.round, it))}
        self._host.messenger.send(busy - self._called_off, Interrupt(run.cell.id))
        self._called_off |= busy


def refuse(caller: Caller) -> None:
    caller.fail("The notebook no longer has the items that did not go ahead.")
