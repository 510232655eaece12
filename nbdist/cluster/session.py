"""A cluster's life: putting its parts together, waiting for machines, restarts and shutdown."""

import atexit
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from typing import Self

from nbdist.cluster import status
from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.diagnosis import without_colour
from nbdist.cluster.following import Follower
from nbdist.cluster.formation import Formation
from nbdist.cluster.local_agent import LocalAgent
from nbdist.cluster.messenger import Messenger
from nbdist.cluster.rendezvous import RendezvousStore
from nbdist.cluster.roster_events import RestartAsked
from nbdist.cluster.runs import Run, Runs, Work
from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.cluster.stop_deferred import stop_deferred
from nbdist.errors import NbdistError, RemoteError, Stopped
from nbdist.machine.addresses import lan_addresses
from nbdist.machine.folders import log_folder
from nbdist.output.merge import Bundle, group_equal
from nbdist.output.screen import Panel, Screen
from nbdist.protocol.messages import Shutdown, StoreCall
from nbdist.ranks import RankSpec, name_ranks, name_with_hosts, parse_ranks

Install = Callable[[ClusterHost], object]

_POLL_SECONDS = 0.01
_SHUTDOWN_SECONDS = 5


class Session:
    def __init__(self, settings: Settings, screen: Screen) -> None:
        self._settings, self._screen = settings, screen
        self._server = server = Server(settings)
        self._messenger = Messenger(server)
        self._formation = Formation(server, self._messenger, settings)
        self._runs = Runs(server, self._messenger)
        server.loop.on_bug = self._runs.notices.append
        self._closing = ExitStack()
        self._local: LocalAgent | None = None
        self._pid = os.getpid()
        server.board.on(StoreCall, RendezvousStore(server.loop).handle)
        self.host = ClusterHost(
            settings, screen, server, self._messenger, self._formation, self._runs, self._closing
        )

    # Starting and ending.

    @classmethod
    def start(
        cls, settings: Settings, screen: Screen, timeout: float | None, install: Install
    ) -> Self:
        """A whole cluster, or an error and nothing left. `install` sees it before it starts."""
        try:
            with ExitStack() as undo:
                with stop_deferred():
                    session = cls(settings, screen)
                    install(session.host)
                    session._server.start()
                    atexit.register(session.detach)
                    undo.callback(session.detach)
                    undo.callback(session.detach)  # A second Stop may cut the first short.
                    if settings.local:
                        session._local = LocalAgent(session._server, settings, session.host.folder)
                session.fill(timeout)
                undo.pop_all()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped waiting for the ranks.") from None
        return session

    def fill(self, timeout: float | None) -> None:
        """Wait until every rank has a machine and the group has formed, then show the status."""
        panel, first_time = self._screen.panel(), self._formation.form is None
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            self._wait_for_machines(panel, deadline)
            attendance = self._server.attendance
            if len(attendance.in_group) < attendance.size:
                panel.show(Bundle.of_text(f"Starting {name_ranks(range(attendance.size))}…"))
            self.host.await_group()
        except BaseException as error:
            panel.show(Bundle.of_text(self._who_has_joined()))
            if isinstance(error, KeyboardInterrupt):
                raise Stopped("KeyboardInterrupt: stopped waiting for the ranks.") from None
            raise
        finally:
            self._server.stop_inviting()
        panel.show(status.render(status.collect(self.host), "\n".join(self._news(first_time))))

    def restart(self, spec: RankSpec) -> list[int]:
        self._server.check_open()
        ranks = parse_ranks(spec, self._server.attendance.size)
        self.host.await_machines(ranks)
        for run in filter(None, map(self._runs.run_on, ranks)):
            run.stopping = True
        self._server.do(lambda: self._server.tell(RestartAsked(tuple(ranks))))
        try:
            self.host.await_group()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped waiting. The restart goes on.") from None
        return ranks

    def shutdown(self) -> None:
        if self._server.closed:
            return
        attendance = self._server.attendance
        machines = [member for member in attendance.machines if not member.left]
        try:
            asked = [self._messenger.call_agent(it, Shutdown()) for it in machines if it.present]
            wait(asked, _SHUTDOWN_SECONDS)
        finally:
            self.detach()
        if missed := [rank for it in machines if not it.present for rank in it.ranks]:
            who = name_with_hosts(missed, attendance.host_names)
            self._screen.say(
                f"{who}: out of reach. If the worker still runs, Ctrl-C there ends it."
            )

    def detach(self) -> None:
        """End the local ranks, and leave the remote ones running for the next notebook."""
        if self._server.closed or os.getpid() != self._pid:
            return
        with stop_deferred():
            atexit.unregister(self.detach)
            if self._local:
                self._local.end()
            self._server.close()
            self._runs.logs.flush()
            self._closing.close()

    def _wait_for_machines(self, panel: Panel, deadline: float) -> None:
        server = self._server
        instructions = self._instructions(server.invite()) if self._awaits_workers() else ""
        while server.attendance.ranks_in("gone"):
            if self._local:
                self._local.check()
            if awaits_workers := self._awaits_workers():
                parts = instructions, self._who_has_joined(), server.last_refusal
                panel.show(Bundle.of_text("\n".join(filter(None, parts))))
                if time.monotonic() > deadline:
                    raise NbdistError(
                        f"The wait timed out. {self._who_has_joined()} "
                        "`nbdist doctor ADDRESS` on a missing machine finds out why."
                    )
            time.sleep(_POLL_SECONDS * (5 if awaits_workers else 1))
        server.stop_inviting()

    def _awaits_workers(self) -> bool:
        gone = self._server.attendance.ranks_in("gone")
        return any(rank >= self._settings.local for rank in gone)

    def _instructions(self, code: str) -> str:
        settings = self._settings
        best, *others = [settings.address] if settings.address else lan_addresses() or ["127.0.0.1"]
        lines = ["On each PC, type:", "", f"nbdist worker {best}:{settings.port} --code {code}", ""]
        if others:
            lines.append(f"This machine's other addresses: {', '.join(others)}.")
        return "\n".join(lines)

    def _who_has_joined(self) -> str:
        if not (wanted := self._settings.remote):
            return "The ranks did not start."
        attendance = self._server.attendance
        here = [it.hello for it in attendance.machines if it.present and not it.local]
        here += attendance.applicants
        names = ", ".join(sorted(f"{it.host.name} ({it.host.address})" for it in here))
        count = f"{sum(hello.procs for hello in here)} of {wanted} remote ranks joined"
        return f"{count}: {names}." if names else f"{count}."

    def _news(self, first_time: bool) -> list[str]:
        lines, attendance = [], self._server.attendance
        if self._formation.fallback_reason:
            lines.append(f"Using the zmq transport: {self._formation.fallback_reason}.")
        warnings = {rank: facts.warning for rank, facts in self._formation.seated.items()}
        for ranks, warning in group_equal(warnings):
            if warning:
                who = name_with_hosts(ranks, attendance.host_names)
                lines.append(f"Warning for {who}: {warning}")
        if not first_time:
            return [*lines, "The cluster was already running, and is kept."]
        held = [(it.ranks, it.hello.held) for it in attendance.machines if it.hello.held]
        if kept := [ranks[slot] for ranks, had in held for slot in had.used]:
            lines.append(f"Re-attached to {name_ranks(kept)}: the variables there were kept.")
            lines.append(f"%dist_output shows what they last ran. Older logs: {log_folder()}")
        for run in list(self._runs.unclaimed):
            state = "ended meanwhile" if run.done else "is still running"
            lines.append(f"Cell {run.cell.number} {state}: %dist_wait shows it.")
        return lines

    # Cells in the background.

    def begin_in_background(self, code: Work, spec: RankSpec) -> Run:
        ranks = self.host.select_for_cell(spec)
        run = self._runs.prepare(self._screen.cell_number(), ranks, False)
        self._runs.begin_unfollowed(run, code)
        self._screen.say(
            f"Cell {run.cell.number} runs in the background on {name_ranks(run.cell.ranks)}: "
            "%dist_wait follows it, and %dist_interrupt stops it."
        )
        return run

    def wait(self) -> Run | None:
        self._server.check_open()
        if not (runs := self._runs.awaiting_wait()):
            self._screen.say("Nothing is running.")
        for run in runs:
            with self.host.ending(run):
                self._follower(run).follow()
        return runs[-1] if runs else None

    def interrupt(self) -> None:
        self._server.check_open()
        busy = map(self._runs.run_on, range(self._server.attendance.size))
        runs, errands = list(dict.fromkeys(filter(None, busy))), status.stop_errands(self.host)
        if errands or not runs:
            self._screen.say("\n".join(errands) or "Nothing is running.")
        for run in runs[1:]:
            self._runs.stop(run)
        for run in runs:
            lines = self._follower(run).stop()
            if not run.done:
                raise RemoteError(without_colour("\n".join(lines)), sorted(run.execution.running))
            self._screen.say("\n".join([f"Stopped cell {run.cell.number}.", *lines]))

    def _follower(self, run: Run) -> Follower:
        return Follower(self._server, self._runs, self._screen, run)
