"""Waiting for a cell on the caller's thread: showing it, stopping it, and raising its error."""

import _thread
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from queue import Empty

from nbdist.cluster import diagnosis
from nbdist.cluster.run_table import RunTable
from nbdist.cluster.runs import Run, Work
from nbdist.cluster.server import Server
from nbdist.errors import Stopped, describe
from nbdist.output.merge import label
from nbdist.output.screen import Screen, Viewer
from nbdist.protocol.reports import Recovery

_FRAME_SECONDS = 0.02
_STOP_SECONDS = 1.4  # Stop hands control back within two seconds, whatever the ranks do.
_RECOVERY_SECONDS = 5


class Follower:
    def __init__(
        self,
        server: Server,
        runs: RunTable,
        screen: Screen,
        run: Run,
        silent: bool = False,
        at_each_frame: Sequence[Callable[[Sequence[int]], object]] = (),
    ) -> None:
        self._server, self._runs, self._screen, self._run = server, runs, screen, run
        self._advice, self._at_each_frame = server.advice, at_each_frame
        self._viewer = _NoViewer(run.output) if silent else screen.viewer(run.output)

    def follow(self, work: Work | None = None, timeout: float | None = None) -> None:
        """Start the run, if `work` is given, and wait for its end."""
        run = self._run
        try:
            if work is not None:
                self._runs.begin(run, work)
            in_time = self._wait(time.monotonic() + (timeout or float("inf")))
        except KeyboardInterrupt:
            lines = self.stop()
            kept = "" if run.execution.deaths else " The ranks keep their variables."
            raise Stopped("\n".join([f"KeyboardInterrupt: stopped.{kept}", *lines])) from None
        if not in_time:
            late = run.execution.running
            raise diagnosis.timed_out(timeout or 0, self.stop(), late)
        self._let_go()
        if run.refusal:
            raise run.refusal
        if run.execution.dropped:
            return
        if run.execution.failed or not run.done:
            recoveries = self._recoveries(time.monotonic() + _RECOVERY_SECONDS)
            hosts = self._server.membership.hosts
            if news := diagnosis.went_on_without(run.execution, hosts, self._advice):
                self._screen.say(news)
                return
            if run.stopping and run.done and not run.execution.deaths:
                lines = diagnosis.interruption(run.execution, hosts, self._advice, (), recoveries)
                self._screen.say("\n".join([f"Cell {run.cell.number} has now stopped.", *lines]))
                return
            raise diagnosis.failure(run.execution, hosts, self._advice, recoveries)

    def stop(self) -> list[str]:
        """Stop the run, and say where that left the ranks."""
        run, deadline = self._run, time.monotonic() + _STOP_SECONDS
        self._runs.stop(run)
        recoveries = {}
        with contextlib.suppress(KeyboardInterrupt):
            self._wait(deadline)
            recoveries = self._recoveries(deadline + 0.2)
        self._let_go()
        hosts, unreachable = self._server.membership.hosts, self._unreachable()
        return diagnosis.interruption(run.execution, hosts, self._advice, unreachable, recoveries)

    def _wait(self, deadline: float) -> bool:
        """False if the deadline came first."""
        run, execution = self._run, self._run.execution
        while True:
            if not run.done:
                with contextlib.suppress(Empty):
                    run.bell.get(timeout=_FRAME_SECONDS)
            needs_no_more = run.attend(run)
            if run.done or execution.dropped:
                return True
            self._server.check_open()
            unreachable = self._unreachable()
            only_absent = needs_no_more and execution.running.issubset(unreachable)
            if unreachable and (only_absent or execution.is_over(unreachable)):
                self._runs.stop(run, only_absent=True)  # In case that machine does come back.
                return True
            if time.monotonic() > deadline:
                return False
            if run.prompts and not run.stopping:
                with _interrupted_at(deadline):
                    self._answer_prompt()
            for look in self._at_each_frame:
                look(run.cell.ranks)
            note = diagnosis.progress_note(execution, self._server.membership.hosts, unreachable)
            notes = note, *self._server.slow_links(execution.running)
            self._viewer.refresh("\n".join(filter(None, notes)))

    def _unreachable(self) -> list[int]:
        return self._server.membership.ranks_in("gone", among=self._run.execution.running)

    def _answer_prompt(self) -> None:
        prompt, caller = self._run.prompts.popleft()
        self._viewer.refresh("", now=True)
        try:
            answer = self._screen.ask(f"{label([caller.rank])} {prompt.text}", prompt.password)
        except Exception as error:
            caller.fail(f"The notebook cannot take input here ({describe(error)}).")
            return
        with self._run.output.editing(caller.rank) as transcript:
            transcript.write("stdout", f"{prompt.text}{'' if prompt.password else answer}\n")
        caller.reply(answer)

    def _let_go(self) -> None:
        run = self._run
        self._viewer.finish(run.lingering)
        if not run.done:
            self._runs.leave_for_wait(run)
        elif not run.execution.dropped:  # That has yet to be told.
            run.announced = True
            if not run.cell.note:  # Its feature has more to tell.
                self._runs.forget_if_done(run)

    def _recoveries(self, deadline: float) -> dict[int, Recovery]:
        self._runs.await_drops()
        asked = {
            rank: answer
            for rank, answer in self._run.recoveries.items()
            if self._server.membership.state(rank) == "idle"
        }
        while wait(asked.values(), 0.05).not_done and time.monotonic() < deadline:
            pass
        if not all(answer.done() for answer in self._run.recoveries.values()):
            self._runs.report_recovery_later(self._run)
        return self._run.recovered()


class _NoViewer(Viewer):
    """For nbdist's own jobs, which may run from a widget, where no cell could show output."""

    def refresh(self, note: str, now: bool = False) -> None:
        """Nothing is shown."""

    def finish(self, lingering: bool = False) -> None:
        """Nothing is shown."""


@contextlib.contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Leaves the block at the deadline. Nothing but an interrupt ends Jupyter's prompt."""
    if deadline == float("inf") or threading.current_thread() is not threading.main_thread():
        yield
        return
    alarm = threading.Timer(deadline - time.monotonic(), _thread.interrupt_main)
    alarm.start()
    try:
        yield
    except KeyboardInterrupt:
        if time.monotonic() < deadline:
            raise
    finally:
        alarm.cancel()
