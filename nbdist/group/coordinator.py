"""Joins the pure matcher and watch to the mesh, the clock and the threads."""

import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

from nbdist.errors import CollectiveAbandoned
from nbdist.group import callsite
from nbdist.group.alone import check_not_alone
from nbdist.group.callbacks import Callbacks
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.recorder import Recorder
from nbdist.group.rules.calls import Blocked, Call, CellRun, Stage
from nbdist.group.rules.matcher import Matcher
from nbdist.group.rules.messages import NO_CELL, Fault, Heartbeat, Message, Probe, ProbeReply
from nbdist.group.rules.watch import DeadlockWatch
from nbdist.group.thread_pool import ThreadPool
from nbdist.group.torch_autograd import is_waiting_for_backward
from nbdist.group.transport.mesh import Mesh
from nbdist.group.transport.staging import HostBuffers
from nbdist.machine import clock
from nbdist.protocol.reports import Outcome
from nbdist.ranks import name_with_hosts

SLICE = 0.05  # No wait goes longer without looking for an interrupt.
_POOLED = ("ThreadPoolExecutor", "asyncio", "nbdist", "Dummy")


class GivenUp(Exception):
    """Unwinds the code that was carrying a call out. The reason is the call's `fault`."""


class _Origin(threading.local):
    call: Call | None = None  # The one whose future's callbacks this thread is running.


class Coordinator:
    """Methods need `with coordinator.lock:`, unless they say otherwise."""

    def __init__(self, rank: int, size: int, host: str, address: str) -> None:
        self.rank = rank
        self.use_gloo = False
        self.mesh = Mesh(rank, host, address)
        self.matcher = Matcher(rank, self.send)
        self.matcher.hosts[rank] = host
        self.matcher.on_failed = lambda call: self.mesh.notify()
        self.matcher.on_cell_end = self._note_threads
        self.watch = DeadlockWatch(self.matcher, size, self.mesh.send, self._has_busy_threads)
        self.workers = ThreadPool()
        self.buffers = HostBuffers()
        self.gloo_queues: weakref.WeakSet[Any] = weakref.WeakSet()  # With a Gloo group, or a claim.
        self.recorder = Recorder(rank)
        self.deliver: Callable[[int, Message], None] = self.matcher.receive
        self.callbacks = Callbacks(self.current_cell)
        self._origin = _Origin()
        self.queued: dict[int, deque[Message]] = defaultdict(deque)  # By rank, until it has room.
        self._started_by: MutableMapping[threading.Thread, int] = weakref.WeakKeyDictionary()
        self._hosts_threads = set(threading.enumerate())  # Those from before any user code ran.
        # What a call needs on its way. Only `World` and `PointToPoint` reach past these.
        self.lock: AbstractContextManager[None] = self.mesh
        self.hosts = self.matcher.hosts
        self.open, self.announce = self.matcher.open, self.matcher.announce
        self.take_turn, self.fail = self.matcher.take_turn, self.matcher.fail
        self.blame, self.submit = self.matcher.blame, self.workers.submit
        self.sleep, self.notify = self.mesh.pause, self.mesh.notify
        self.has_room = self.mesh.has_room
        self.mesh.on_message = self._on_message
        self.mesh.on_tick = self._on_tick
        self.mesh.on_found = self.matcher.peer_returned
        self.mesh.is_impatient_for = self._is_needed

    @property
    def address(self) -> str:
        return self.mesh.peer.address

    def send(self, rank: int, message: Message) -> None:
        if rank != self.rank:
            self.watch.sent[rank] += 1
            while self.queued[rank] and type(message) is not Heartbeat:  # Only that may overtake.
                self.mesh.send(rank, self.queued[rank].popleft())
            self.mesh.send(rank, message)

    def enqueue(self, rank: int, message: Message) -> None:
        """Send it when the link has room. Its data is copied only then, and must not change."""
        self.watch.sent[rank] += 1
        self.queued[rank].append(message)
        self.send_queued()

    def send_queued(self) -> None:
        for rank, messages in self.queued.items():
            while messages and self.has_room(rank):
                self.mesh.send(rank, messages.popleft())

    def forget(self, rank: int) -> None:
        """The rank was replaced. The new one must get, and count, nothing meant for the old."""
        self.queued.pop(rank, None)
        self.watch.forget(rank)

    def _on_tick(self) -> None:
        self.send_queued()
        self.watch.tick(clock.now())

    def _on_message(self, rank: int, message: Message) -> None:
        if type(message) is Probe or type(message) is ProbeReply:
            self.watch.receive(rank, message)
        else:
            self.watch.seen[rank] += 1
            self.deliver(rank, message)

    def _is_needed(self, rank: int) -> bool:
        run = self.matcher.running
        return bool(run and run.needs_all and rank in run.cell.ranks)

    def _has_busy_threads(self) -> bool:
        ignored = {thread.ident for thread in self._hosts_threads if thread.is_alive()}
        run = self.matcher.running
        return callsite.threads_run_users_code({*ignored, run.thread if run else None})

    def new_call(self, kind: str, ranks: tuple[int, ...]) -> tuple[Call, dict[str, Any]]:
        """Needs no lock. Also returns the caller's variables, by which its tensors are named."""
        run, thread, started_by = self.matcher.running, None, NO_CELL
        frame = callsite.users_frame(sys._getframe(2))
        check_not_alone(kind, ranks)
        if not run or threading.get_ident() != run.thread:
            if origin := self._origin.call:
                call = Call(kind, ranks, origin.where, origin.cell, clock.now(), origin.thread)
                call.started_by = origin.started_by
                return call, {}
            if run := self.current_cell():
                frame = frame or callsite.users_frame(callsite.thread_frames().get(run.thread))
            else:
                thread = threading.current_thread()
                started_by = self._cell_that_started(thread)
                if started_by in self.matcher.stopped_cells:
                    raise CollectiveAbandoned(
                        f"{kind} cannot run: the cell that started this thread was stopped. "
                        "Start a new thread on every rank."
                    )
        where = callsite.name_line(frame)
        call = Call(kind, ranks, where, run, clock.now(), thread)
        call.started_by = started_by
        return call, frame.f_globals if frame else {}

    def _cell_that_started(self, thread: threading.Thread) -> int:
        with self.mesh:
            run = self.matcher.running
            if run and thread not in run.older_threads:
                return run.cell.id
            return self._started_by.get(thread, NO_CELL)

    def _note_threads(self, run: CellRun) -> None:
        # A pool's threads outlive their task, so only what they call during the cell is its own.
        for thread in threading.enumerate():
            if thread not in run.older_threads and not thread.name.startswith(_POOLED):
                self._started_by[thread] = run.cell.id

    def cancel_cell(self, outcome: Outcome) -> None:
        self.matcher.cancel_cell(outcome)
        self.mesh.notify()

    def current_cell(self) -> CellRun | None:
        """Needs no lock. The cell that waits while this thread waits, if there is one."""
        run = self.matcher.running
        if run and (threading.get_ident() == run.thread or is_waiting_for_backward(run.thread)):
            return run
        return None

    def raise_if_failed(self, call: Call) -> None:
        if held_interrupts.pending():
            self.stop(call)
        elif call.deadline and call.missing() and time.monotonic() > call.deadline:
            late = name_with_hosts(call.missing(), self.matcher.hosts)
            self.matcher.fail(call, Fault("abandoned", f"{late} did not arrive within its timeout"))
        if call.fault or call.stage is Stage.DONE:
            raise GivenUp

    def stop(self, call: Call) -> None:
        self.matcher.fail(call, self.matcher.stopped())

    def pause(self, call: Call) -> None:
        """Wait for news, unless the call has failed."""
        self.raise_if_failed(call)
        self.mesh.pause(SLICE)

    def block(self, call: Call | None, limited: bool = False) -> Blocked | None:
        """Note that this thread is about to wait. Pass the result to `unblock`."""
        run = self.current_cell()
        if not run:
            return None
        blocked = Blocked(call, clock.now())
        if not limited:
            run.blocked = blocked
        return blocked

    def unblock(self, blocked: Blocked | None) -> None:
        if blocked and (run := self.matcher.running):
            run.blocked = None
            self.recorder.add_wait(blocked.since, blocked.call.matched if blocked.call else 0)

    def own_failure(self, error: BaseException) -> Fault:
        return self.matcher.blame(self.rank, f"failed ({type(error).__name__}: {error})")

    def finish(self, call: Call) -> None:
        self.matcher.close(call)
        if call.cell and self.matcher.running:
            self.recorder.add(call)
        if call.fault:
            call.result = None
        for action in call.on_done:
            action()
        call.on_done = ()
        self.mesh.notify()

    def run_callbacks(self, call: Call, settle: Callable[[], None]) -> None:
        """Settle a future on a thread, whose own collectives then belong to the call's cell."""
        run = call.cell

        def job() -> None:
            self._origin.call = call
            try:
                settle()
            finally:
                self._origin.call = None
                if run:
                    with self.mesh:
                        run.callbacks -= 1
                        self.mesh.notify()

        if run:
            run.callbacks += 1
        self.workers.submit(job)
