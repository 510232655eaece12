"""A live cluster's parts, and its life from the wait for machines to shutdown."""

import atexit
import contextlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from pathlib import Path

from nbdist.cluster import status
from nbdist.cluster.diagnosis import describe_gone, name_with_hosts
from nbdist.cluster.following import Follower
from nbdist.cluster.formation import Formation
from nbdist.cluster.local_agent import LocalAgent
from nbdist.cluster.runs import Run, Runs
from nbdist.cluster.server import Hub
from nbdist.cluster.settings import Settings
from nbdist.cluster.sharing import Sharing
from nbdist.cluster.shield import stop_deferred
from nbdist.errors import NbdistError, Stopped
from nbdist.features.journal.on_cluster import Insight
from nbdist.machine.addresses import lan_addresses
from nbdist.machine.folders import log_folder
from nbdist.output.merge import Bundle, group_equal
from nbdist.output.screen import Panel, Screen
from nbdist.protocol.messages import Shutdown
from nbdist.ranks import RankSpec, name_ranks, parse_ranks

_POLL_SECONDS = 0.01
_RETURN_SECONDS = 6  # Long enough for a worker to dial again after the laptop wakes.
_SHUTDOWN_SECONDS = 5


class Session:
    def __init__(self, settings: Settings, screen: Screen) -> None:
        self.settings, self.screen = settings, screen
        self.folder = Path.cwd()  # The local ranks', wherever the notebook goes with %cd.
        self.hub = Hub(settings)
        self.formation = Formation(self.hub)
        self.runs = Runs(self.hub, self.formation)
        self.on_close: list[Callable[[], None]] = []
        self._local: LocalAgent | None = None
        self._pid = os.getpid()
        self.sharing = Sharing(self)
        self.insight = Insight(self)

    # Starting and ending.

    @classmethod
    def start(
        cls,
        settings: Settings,
        screen: Screen,
        timeout: float | None,
        listeners: Iterable[Callable[["Session"], None]] = (),
    ) -> "Session":
        """A whole cluster, or an error and nothing left. `listeners` see it before it starts."""
        try:
            with contextlib.ExitStack() as undo:
                with stop_deferred():
                    session = cls(settings, screen)
                    for listener in listeners:
                        listener(session)
                    session.hub.start()
                    atexit.register(session.detach)
                    undo.callback(session.detach)
                    undo.callback(session.detach)  # A second Stop may land before the shield is up.
                    if settings.local:
                        session._local = LocalAgent(session.hub, session.folder)
                session.fill(timeout)
                undo.pop_all()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped waiting for the ranks.") from None
        return session

    def fill(self, timeout: float | None) -> None:
        """Wait until every rank has a machine and the group has formed, then show the status."""
        panel, first_time = self.screen.panel(), self.formation.form is None
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            self._wait_for_machines(panel, deadline)
            if first_time or len(self.formation.ready) < self.settings.size:
                panel.show(Bundle.of_text(f"Starting {name_ranks(range(self.settings.size))}…"))
            self.formation.request()
            self._await_formation()
        except BaseException as error:
            panel.show(Bundle.of_text(self._attendance()))
            if isinstance(error, KeyboardInterrupt):
                raise Stopped("KeyboardInterrupt: stopped waiting for the ranks.") from None
            raise
        finally:
            self.hub.stop_inviting()
        panel.show(status.render(self.status(), "\n".join(self._news(first_time))))

    def shutdown(self) -> None:
        if self.hub.closed:
            return
        members = self.hub.members
        missed = [r for it in members if not it.reachable and not it.left for r in it.ranks]
        try:
            asked = [self.hub.call_agent(it, Shutdown()) for it in members if it.reachable]
            wait(asked, _SHUTDOWN_SECONDS)
        finally:
            self.detach()
        if missed:
            who = name_with_hosts(missed, self.hub.hosts)
            self.screen.say(f"{who}: out of reach. If the worker still runs, Ctrl-C there ends it.")

    def detach(self) -> None:
        """End the local ranks, and leave the remote ones running for the next notebook."""
        if self.hub.closed or os.getpid() != self._pid:
            return
        with stop_deferred():
            atexit.unregister(self.detach)
            if self._local:
                self._local.end()
            self.hub.close()
            self.formation.close()
            self.runs.logs.flush()
            for listener in self.on_close:
                listener()

    def _wait_for_machines(self, panel: Panel, deadline: float) -> None:
        hub = self.hub
        instructions = self._instructions(hub.invite()) if hub.vacant() else ""
        while hub.unreachable(range(self.settings.size)):
            if self._local:
                self._local.check()
            if hub.vacant():
                parts = instructions, self._attendance(), hub.last_refusal
                panel.show(Bundle.of_text("\n".join(filter(None, parts))))
                if time.monotonic() > deadline:
                    raise NbdistError(
                        f"The wait timed out. {self._attendance()} "
                        "`nbdist doctor ADDRESS` on a missing machine finds out why."
                    )
            time.sleep(_POLL_SECONDS * (5 if hub.vacant() else 1))
        hub.stop_inviting()

    def _instructions(self, code: str) -> str:
        settings = self.settings
        best, *others = [settings.address] if settings.address else lan_addresses() or ["127.0.0.1"]
        lines = ["On each PC, type:", "", f"nbdist worker {best}:{settings.port} --code {code}", ""]
        if others:
            lines.append(f"This machine's other addresses: {', '.join(others)}.")
        return "\n".join(lines)

    def _attendance(self) -> str:
        if not self.settings.remote:
            return "The ranks did not start."
        here = [it.hello for it in self.hub.members if it.reachable and not it.local]
        here += self.hub.queued
        names = ", ".join(sorted(f"{it.host.name} ({it.host.address})" for it in here))
        count = (
            f"{sum(hello.procs for hello in here)} of {self.settings.remote} remote ranks joined"
        )
        return f"{count}: {names}." if names else f"{count}."

    def _news(self, first_time: bool) -> list[str]:
        lines, hosts = [], self.hub.hosts
        if self.formation.fallback_reason:
            lines.append(f"Using the zmq transport: {self.formation.fallback_reason}.")
        warnings = {rank: facts.warning for rank, facts in self.formation.seated.items()}
        for ranks, warning in group_equal(warnings):
            if warning:
                lines.append(f"Warning for {name_with_hosts(ranks, hosts)}: {warning}")
        if not first_time:
            return [*lines, "The cluster was already running, and is kept."]
        held = {it: it.hello.held for it in self.hub.members if it.hello.held}
        if kept := [member.ranks[slot] for member, had in held.items() for slot in had.used]:
            lines.append(f"Re-attached to {name_ranks(kept)}: the variables there were kept.")
            lines.append(f"Output from before the restart is in the logs, under {log_folder()}.")
        for run in list(self.runs.unclaimed):
            state = "ended meanwhile" if run.done else "is still running"
            lines.append(f"Cell {run.cell.number} {state}: %dist_wait shows it.")
        return lines

    # Using it.

    def status(self, stacks: bool = False) -> list[status.RankStatus]:
        self.hub.check_open()
        return status.collect(self.hub, self.formation, self.runs, stacks)

    def select(self, spec: RankSpec, idle: bool = True) -> list[int]:
        """The ranks that `spec` names, once they are all in the group and, if asked, idle."""
        self.hub.check_open()
        ranks = parse_ranks(spec, self.settings.size)
        try:
            self.await_machines(ranks)
            if not self.formation.ready.issuperset(ranks):
                if self.formation.latest.done():
                    self.formation.request()
                self._await_formation()
            elif len(ranks) > 1:
                with contextlib.suppress(NbdistError):  # That concerns other ranks.
                    self._await_formation()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped before anything ran.") from None
        finally:
            self.say_notices()
        if idle:
            self.runs.check_idle(ranks)
        return ranks

    def await_machines(self, ranks: list[int]) -> None:
        deadline = time.monotonic() + _RETURN_SECONDS
        while away := self.hub.unreachable(ranks):
            members = {self.hub.seats[rank] for rank in away}
            hopeless = any(it.left and not it.local for it in members)
            if hopeless or time.monotonic() > deadline:
                raise NbdistError(describe_gone(away, self.hub.hosts))
            time.sleep(_POLL_SECONDS)

    def restart(self, spec: RankSpec) -> list[int]:
        self.hub.check_open()
        ranks = parse_ranks(spec, self.settings.size)
        self.await_machines(ranks)
        for rank in ranks:
            if run := self.runs.busy.get(rank):
                run.stopping = True
        self.hub.loop.submit(lambda: self.formation.restart(ranks)).result()
        try:
            self._await_formation()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped waiting. The restart goes on.") from None
        return ranks

    def follower(self, run: Run) -> Follower:
        return Follower(self.hub, self.runs, self.screen, run)

    def unclaimed(self) -> list[Run]:
        """The runs that nobody is following, less those that were stopped and have ended."""
        self.hub.check_open()
        return [run for run in list(self.runs.unclaimed) if not (run.done and run.stopping)]

    def say_notices(self) -> None:
        while self.runs.notices:
            self.screen.say(self.runs.notices.popleft())
        for run in self.unclaimed():
            if run.done and run.execution.failed and not run.announced:
                run.announced = True
                self.screen.say(f"Background cell {run.cell.number} failed: %dist_wait shows how.")

    def _await_formation(self) -> None:
        while not (latest := self.formation.latest).done():
            wait([latest], 0.05)
        latest.result()
