"""A cluster's life: putting its parts together, waiting for machines, restarts and shutdown."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from nbdist.cluster import ports, resizing, status
from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.formation import Formation
from nbdist.cluster.local_agent import LocalAgent
from nbdist.cluster.membership import Member, Membership
from nbdist.cluster.messenger import Messenger
from nbdist.cluster.queueing import name_cells
from nbdist.cluster.rendezvous import RendezvousStore
from nbdist.cluster.roster_events import GrowthAsked, RemovalAsked, RemovalDone, RestartAsked
from nbdist.cluster.run_reports import RunReports
from nbdist.cluster.run_table import RunTable
from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError, Stopped
from nbdist.group.held_interrupts import held_interrupts
from nbdist.machine.addresses import lan_addresses
from nbdist.machine.folders import log_folder
from nbdist.net import discovery
from nbdist.output.merge import Bundle
from nbdist.output.screen import Panel, Screen
from nbdist.protocol.frames import AUTOMATIC_PORTS
from nbdist.protocol.messages import SetEnvironment, Shutdown, StoreCall
from nbdist.ranks import RankSpec, group_equal, name_ranks, name_with_hosts, parse_ranks

Install = Callable[[ClusterHost], object]

_POLL_SECONDS = 0.01
_SHUTDOWN_SECONDS = 5


class Session:
    def __init__(self, settings: Settings, screen: Screen) -> None:
        self._screen = screen
        self._server = server = Server(settings)
        self._messenger = Messenger(server)
        self._formation = Formation(server, self._messenger, settings)
        self._runs = RunTable(server, self._messenger)
        RunReports(self._runs, server.dispatcher)
        server.loop.on_bug = self._formation.on_news = self._runs.notices.append
        self._is_listening = bool(settings.remote)
        self._closing = ExitStack()
        self._local: LocalAgent | None = None
        self._pid = os.getpid()
        server.dispatcher.on(StoreCall, RendezvousStore(server.loop).handle)
        self.host = ClusterHost(
            settings, screen, server, self._messenger, self._formation, self._runs, self._closing
        )

    # Starting.

    @classmethod
    def start(
        cls, settings: Settings, screen: Screen, timeout: float | None, install: Install
    ) -> Self:
        """A whole cluster, or an error and nothing left. `install` sees it before it starts."""
        try:
            with ExitStack() as undo:
                with held_interrupts:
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
        panel, before = self._screen.panel(), self._server.membership
        first_time = self._formation.form is None
        deadline = time.monotonic() + (timeout or float("inf"))
        try:
            self._wait_for_machines(panel, deadline)
            membership = self._server.membership
            if new := [rank for rank, seat in enumerate(membership.seats) if not seat.formed]:
                panel.show(Bundle.of_text(f"Starting {name_ranks(new)}…"))
            self.host.await_group()
        except BaseException as error:
            panel.show(Bundle.of_text(self._who_has_joined()))
            if isinstance(error, KeyboardInterrupt):
                raise Stopped("KeyboardInterrupt: stopped waiting for the ranks.") from None
            raise
        finally:
            self._server.stop_inviting()
        if record := self._server.port_record:
            ports.remember(self._server.port, record)
        news = [*self._news(None if first_time else before), *self._update_news()]
        panel.show(status.render(status.collect(self.host), "\n".join(news)))
        self.host.say_notices()

    # Growing and shrinking.

    def resize(self, wanted: Settings, timeout: float | None) -> None:
        """Drop ranks that are gone, and wait for new ones, until the numbers are as wanted."""
        self._server.check_open()
        if self._is_listening and self._server.port in (
            [wanted.port] if wanted.port else AUTOMATIC_PORTS
        ):
            wanted = replace(wanted, port=self.host.settings.port)
        wanted = resizing.reconciled(self.host.settings, wanted, self._is_listening)
        before = self._server.membership
        dropped = resizing.ranks_to_drop(before, wanted.local, wanted.remote)
        self._set_environment(wanted)
        if dropped:
            self._take_out(dropped)
            self._screen.say(resizing.describe_removal(before, dropped))
        if wanted.size > self.host.settings.size:
            self._grow(wanted, timeout)
        else:
            self.fill(timeout)

    def _set_environment(self, wanted: Settings) -> None:
        if not (changed := resizing.changed_variables(self.host.settings, wanted)):
            return
        with held_interrupts:
            self.host.settings = replace(self.host.settings, env=wanted.env)
            self._formation.env = wanted.env  # For the ranks that start or come back later.
            self._messenger.send(range(self._server.membership.size), SetEnvironment(changed))
        self._screen.say(
            f"Set {', '.join(changed)} on every rank. A library that has read its settings "
            "already keeps them until %dist_restart."
        )

    def _grow(self, wanted: Settings, timeout: float | None) -> None:
        server, before = self._server, self.host.settings
        resizing.check_can_resize(server.membership)
        growth = GrowthAsked(wanted.local - before.local, wanted.remote - before.remote)
        try:
            with held_interrupts:
                if wanted.remote and not self._is_listening:
                    server.open_to_other_machines(wanted)
                    self._is_listening = True
                self.host.settings = wanted
                self._formation.gpus = wanted.gpus
                server.do(lambda: server.tell(growth))
                if wanted.local and not self._local:
                    self._local = LocalAgent(server, wanted, self.host.folder)
            self.fill(timeout)
        except (NbdistError, KeyboardInterrupt):
            if not server.closed:
                with held_interrupts:
                    self._screen.say(self._undo_growth(before.size))
            raise

    def _undo_growth(self, size: int) -> str:
        server = self._server
        server.do(lambda: server.tell(GrowthAsked()))
        membership = server.membership
        added = range(size, membership.size)
        held = (membership.member_of(rank).hello.held for rank in added)
        if any(it and it.used for it in held):
            self._note_size()
            return f"{name_ranks(added)} came with variables, and stay until %dist_remove."
        if added:
            self._take_out(added)
        self._note_size()
        return f"The cluster has not grown, and keeps its {name_ranks(range(size))}."

    def remove(self, spec: RankSpec) -> None:
        self._server.check_open()
        before = self._server.membership
        ranks = parse_ranks(spec, before.size)
        self._take_out(ranks)
        self._screen.say(resizing.describe_removal(before, ranks))
        try:
            self.host.await_group()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped waiting. The others regroup.") from None
        finally:
            self.host.say_notices()

    def _take_out(self, ranks: Sequence[int]) -> None:
        server = self._server

        def tell_roster() -> None:
            resizing.check_can_resize(server.membership, ranks)
            for run in filter(None, map(self._runs.run_on, ranks)):
                run.stopping = True
            server.tell(RemovalAsked(tuple(ranks)))
            server.tell(RemovalDone())

        with held_interrupts:
            server.do(tell_roster)
            self._note_size()

    def _note_size(self) -> None:
        membership = self._server.membership
        local = len(membership.local_ranks)
        self.host.settings = replace(
            self.host.settings, local=local, remote=membership.size - local
        )
        if self._local and not local:
            self._local.end()
            self._local = None

    # Restarting and ending.

    def restart(self, spec: RankSpec) -> list[int]:
        self._server.check_open()
        ranks = parse_ranks(spec, self._server.membership.size)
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
        membership = self._server.membership
        machines = [member for member in membership.machines if not member.left]
        self.host.say_drops()
        unfinished = [run for run in self._runs.queue() if not run.execution.dropped]
        running = [run.cell for run in unfinished if run.execution.has_begun]
        queued = [run.cell for run in unfinished if run.cell not in running]
        try:
            asked = [self._messenger.call_agent(it, Shutdown()) for it in machines if it.present]
            wait(asked, _SHUTDOWN_SECONDS)
        finally:
            self.detach()
        if running:
            self._screen.say(f"Cut {name_cells(running)} short.")
        if queued:
            self._screen.say(f"Dropped {name_cells(queued)} from the queue.")
        if missed := [rank for it in machines if not it.present for rank in it.ranks]:
            who = name_with_hosts(missed, membership.host_names)
            self._screen.say(
                f"{who}: out of reach. If the worker still runs, Ctrl-C there ends it."
            )
        elif self._server.port in AUTOMATIC_PORTS and self._is_listening:
            ports.forget(self._server.port)

    def detach(self) -> None:
        """End the local ranks, and leave the remote ones running for the next notebook."""
        if self._server.closed or os.getpid() != self._pid:
            return
        with held_interrupts:
            atexit.unregister(self.detach)
            if self._local:
                self._local.end()
            self._server.close()
            self._runs.logs.flush()
            self._closing.close()

    def _wait_for_machines(self, panel: Panel, deadline: float) -> None:
        server = self._server
        server.last_refusal = ""
        instructions = self._instructions(server.invite()) if self._awaits_workers() else ""
        while server.membership.ranks_in("gone") or server.membership.growing:
            if self._local:
                self._local.check()
            if awaits_workers := self._awaits_workers():
                news = self._who_has_joined(), server.last_refusal, *server.updates.news.values()
                parts = instructions, server.announcer_warning, *news
                panel.show(Bundle.of_text("\n".join(filter(None, parts))))
                if time.monotonic() > deadline:
                    raise NbdistError(
                        f"The wait timed out. {self._who_has_joined()} "
                        "`nbdist doctor ADDRESS` on a missing machine finds out why."
                    )
            time.sleep(_POLL_SECONDS * (5 if awaits_workers else 1))
        server.stop_inviting()

    def _awaits_workers(self) -> bool:
        return sum(len(it.ranks) for it in self._present_workers()) < self.host.settings.remote

    def _present_workers(self) -> list[Member]:
        return [it for it in self._server.membership.machines if it.present and not it.local]

    def _instructions(self, code: str) -> str:
        settings = self.host.settings
        best, *others = [settings.address] if settings.address else lan_addresses() or ["127.0.0.1"]
        arguments = f"{best}:{self._server.port} --code {code}"
        is_announced = discovery.is_on() and not best.startswith("127.")
        lines = [
            "On each PC, type this in a clone of nbdist:\n",
            f"python run.py worker {f'--code {code}' if is_announced else arguments}\n",
            "Where nbdist is installed, or if the PC does not find this notebook:\n",
            f"nbdist worker {arguments}\n",
        ]
        if others:
            lines.append(f"This machine's other addresses: {', '.join(others)}.")
        return "\n".join(lines)

    def _who_has_joined(self) -> str:
        if not (wanted := self.host.settings.remote):
            return "The ranks did not start."
        here = [(it.host, len(it.ranks)) for it in self._present_workers()]
        here += [(it.host, it.procs) for it in self._server.membership.applicants]
        names = ", ".join(sorted(f"{host.name} ({host.address})" for host, _ in here))
        count = f"{sum(procs for _, procs in here)} of {wanted} remote ranks joined"
        return f"{count}: {names}." if names else f"{count}."

    def _news(self, before: Membership | None) -> list[str]:
        """`before` is None for a new cluster."""
        lines, membership = [], self._server.membership
        if self._formation.fallback_reason:
            lines.append(f"Using the zmq transport: {self._formation.fallback_reason}.")
        warnings = {rank: facts.warning for rank, facts in self._formation.seated.items()}
        for ranks, warning in group_equal(warnings):
            if warning:
                who = name_with_hosts(ranks, membership.host_names)
                lines.append(f"Warning for {who}: {warning}")
        kept = [
            rank
            for rank, seat in enumerate(membership.seats)
            if (held := membership.member_of(rank).hello.held) and seat.slot in held.used
        ]
        if before:
            old = {(seat.member, seat.slot) for seat in before.seats}
            new = [at for at, it in enumerate(membership.seats) if (it.member, it.slot) not in old]
            lines.append("The cluster was already running, and is kept.")
            if empty := set(new).difference(kept):
                lines.append(resizing.describe_empty(empty, self.host.advice.for_empty_ranks))
            return lines
        if kept:
            lines.append(f"Re-attached to {name_ranks(kept)}: the variables there were kept.")
            lines.append(f"{self.host.advice.for_earlier_output} Older logs: {log_folder()}")
            if empty := set(range(membership.size)).difference(kept):
                lines.append(resizing.describe_empty(empty, self.host.advice.for_empty_ranks))
        for run in self._runs.awaiting_wait():
            if run.execution.has_begun:  # The status lists the others.
                state = "ended meanwhile" if run.done else "is still running"
                lines.append(f"Cell {run.cell.number} {state}: %dist_wait shows it.")
        return lines

    def _update_news(self) -> list[str]:
        updates = self._server.updates
        news, updates.news = updates.news, {}
        return [line for line in news.values() if line] + [
            f"{member.host.name} keeps an earlier nbdist, so as not to lose its variables. "
            "After %dist_shutdown, the next %dist_init updates it."
            for member in self._server.membership.machines
            if updates.is_due(member.key, member.hello)
        ]
