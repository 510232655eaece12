"""All that a feature may use of a cluster, in the notebook's process."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from nbdist.cluster.diagnosis import SLOW_SECONDS, describe_gone, why_not_idle
from nbdist.cluster.following import Follower
from nbdist.cluster.formation import Formation
from nbdist.cluster.membership import Member, Membership
from nbdist.cluster.messenger import Messenger
from nbdist.cluster.queueing import describe_drops, name_cells, title_of, warn_of_sleep
from nbdist.cluster.roster_events import GroupWanted
from nbdist.cluster.run_table import RunTable
from nbdist.cluster.runs import Run, Solo, Work
from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError, RemoteError, Stopped
from nbdist.output.merge import Bundle
from nbdist.output.screen import Screen
from nbdist.protocol.encoding import Message, tag_of, unpack
from nbdist.protocol.messages import Seated
from nbdist.protocol.reports import Transport
from nbdist.ranks import RankSpec, format_ranks, name_ranks, name_with_hosts, parse_ranks
from nbdist.transfer.table import Transfers

M = TypeVar("M", bound=Message)
AroundWait = Callable[[M, Run], AbstractContextManager[None]]

_POLL_SECONDS = 0.01
_RETURN_SECONDS = 6  # Long enough for a worker to dial again after the laptop wakes.


class ClusterHost:
    def __init__(
        self,
        settings: Settings,
        screen: Screen,
        server: Server,
        messenger: Messenger,
        formation: Formation,
        runs: RunTable,
        closing: ExitStack,
    ) -> None:
        self.settings, self.screen, self.messenger = settings, screen, messenger
        self.folder = Path.cwd()  # The local ranks', wherever the notebook goes with %cd.
        self._server, self._formation = server, formation
        # These three call back on the I/O thread, which must never be kept waiting.
        self.on = server.dispatcher.on  # A message from a rank or an agent.
        self.listen = server.listen  # One of the roster's actions.
        self.later = server.loop.after
        self.transfers = Transfers(server.dispatcher)  # Those that ranks read and write.
        self.on_close = closing.callback
        self.check_open = server.check_open
        self.run_on, self.run_for = runs.run_on, runs.run_for
        self.runs = runs
        self.notices = runs.notices  # Said before the user's next command.
        self.advice = server.advice
        # These are given a cell's ranks, on the caller's thread. Stop skips those after it.
        self.before_cell: list[Callable[[Sequence[int]], object]] = []
        self.during_cell: list[Callable[[Sequence[int]], object]] = []  # At each frame.
        self.after_cell: list[Callable[[Sequence[int]], object]] = []
        self._around_waits: dict[str, tuple[Any, AroundWait[Any]]] = {}

    @property
    def closed(self) -> bool:
        return self._server.closed

    @property
    def port(self) -> int:
        return self._server.port

    @property
    def membership(self) -> Membership:
        return self._server.membership

    @property
    def facts(self) -> Mapping[int, Seated]:
        """What each rank said of itself when it last joined the group."""
        return self._formation.seated

    @property
    def transport(self) -> Transport | None:
        return form.transport if (form := self._formation.form) else None

    def delay(self, member: Member) -> float | None:
        link = self._server.links.get(member.id)
        return link.delay if link and member.present else None

    def clock_offset(self, member: Member) -> float:
        return link.clock_offset if (link := self._server.links.get(member.id)) else 0.0

    def select(self, spec: RankSpec, idle: bool = True) -> list[int]:
        """The ranks that `spec` names, once they are all in the group and, if asked, idle."""
        self.check_open()
        ranks = parse_ranks(spec, self.membership.size)
        try:
            self.await_machines(ranks)
            if not self.membership.in_group.issuperset(ranks):
                self.await_group()
            elif len(ranks) > 1:
                with suppress(NbdistError):  # That concerns other ranks.
                    self._await_forming()
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped before anything ran.") from None
        finally:
            self.say_notices()
        if idle and (obstacle := why_not_idle(ranks, self.membership)):
            raise NbdistError(obstacle)
        return ranks

    def await_machines(self, ranks: Sequence[int]) -> None:
        deadline = time.monotonic() + _RETURN_SECONDS
        while away := (membership := self.membership).ranks_in("gone", among=ranks):
            hopeless = any(it.left and not it.local for it in map(membership.member_of, away))
            if hopeless or time.monotonic() > deadline:
                raise NbdistError(describe_gone(away, membership.hosts))
            time.sleep(_POLL_SECONDS)

    def await_group(self) -> None:
        """Bring every rank in reach into the group, or raise the reason why not."""
        if not self.membership.forming:
            self._server.do(lambda: self._server.tell(GroupWanted()))
        self._await_forming()

    def _await_forming(self) -> None:
        panel, shown, awaited, since = None, "", list[int](), time.monotonic()
        try:
            while (membership := self.membership).forming:
                self.check_open()
                if (unanswered := self._formation.unanswered) != awaited:
                    awaited, since = unanswered, time.monotonic()
                is_slow = time.monotonic() - since > SLOW_SECONDS
                if (note := _holding_up(awaited, membership) if is_slow else "") != shown:
                    panel, shown = panel or self.screen.panel(), note
                    panel.show(Bundle.of_text(note))
                time.sleep(_POLL_SECONDS)
        finally:
            if panel:
                panel.show(Bundle.of_text(""))
        if membership.failure:
            raise NbdistError(membership.failure)

    def run(
        self,
        work: Work,
        ranks: RankSpec = None,
        *,
        timeout: float | None = None,
        capture: bool = False,
        silent: bool = False,
        attend: Callable[[Run], bool] = lambda run: False,
        note: Message | None = None,
    ) -> Run:
        """Run code or a job as a cell, to its end. `silent` shows none of its output."""
        chosen = self.select_for_cell(ranks)
        run = self.runs.prepare(self.screen.cell_number(), chosen, work, capture, note)
        run.attend = attend
        with self.ending(run):
            self.follower(run, silent).follow(work, timeout)
        return run

    def select_for_cell(self, spec: RankSpec) -> list[int]:
        ranks = self.select(spec)
        for prepare in self.before_cell:
            prepare(ranks)
        return ranks

    def select_for_background(self, spec: RankSpec) -> list[int]:
        """Like `select`, but a rank may be busy with cells that another can be queued behind."""
        ranks = self.select(spec, idle=False)
        if obstacle := self.runs.why_cannot_queue(ranks):
            raise NbdistError(obstacle)
        return ranks

    def begin_in_background(
        self, work: Work, spec: RankSpec, note: Message | None = None, title: str = ""
    ) -> Run:
        """Start it, or queue it on its ranks. `title` is what the queue lists a job as."""
        ranks = self.select_for_background(spec)
        for prepare in self.before_cell:
            prepare(ranks)
        run = self.runs.prepare(self.screen.cell_number(), ranks, work, note=note)
        code = work.work if isinstance(work, Solo) else work
        title = title_of(title or (code if isinstance(code, str) else ""))
        self.runs.begin_unfollowed(run, work, title)
        cell = run.cell
        if ahead := [it.cell for it in self.runs.kept() if it.cell.id in cell.after]:
            self.screen.say(
                f"Cell {cell.number} is queued on {name_ranks(ranks)}, behind {name_cells(ahead)}: "
                "%dist_wait follows the queue, and %dist_interrupt empties it."
            )
            if warning := warn_of_sleep([*ahead, cell], self.membership.local_ranks):
                self.screen.say(warning)
        else:
            self.screen.say(
                f"Cell {cell.number} runs in the background on {name_ranks(ranks)}: "
                "%dist_wait follows it, and %dist_interrupt stops it."
            )
        return run

    def around_wait(self, form: type[M], around: AroundWait[M]) -> None:
        """`%dist_wait` follows each run with such a note inside `around(note, run)`.

        A note is a small message that was given to `run` or `begin_in_background`. The agents keep
        it, so this also holds after the notebook restarts, and for a run that has ended.
        """
        self._around_waits[tag_of(form)] = form, around

    def feature_of(self, run: Run) -> AbstractContextManager[None]:
        if not run.cell.note:
            return nullcontext()
        packet = unpack(run.cell.note)
        form, around = self._around_waits[packet.tag]
        return around(packet.read(form), run)

    @contextmanager
    def ending(self, run: Run) -> Iterator[None]:
        """Around the wait for a cell's end."""
        failure = None
        try:
            yield
        except RemoteError as error:
            failure = error
        for conclude in self.after_cell:
            conclude(run.cell.ranks)
        if failure:
            raise failure

    def follow(self, run: Run) -> None:
        """Show a run that has begun, from its start to its end, and raise its error."""
        self.follower(run).follow()

    def follower(self, run: Run, silent: bool = False) -> Follower:
        hooks = () if silent else self.during_cell
        return Follower(self._server, self.runs, self.screen, run, silent, hooks)

    def say_notices(self) -> None:
        while self.notices:
            self.screen.say(self.notices.popleft())
        for run in self.runs.awaiting_wait():
            if run.done and run.execution.failed and not run.announced:
                run.announced = True
                self.screen.say(f"Background cell {run.cell.number} failed: %dist_wait shows how.")
        self.say_drops()

    def say_drops(self) -> bool:
        """Name the cells that have left the queue without running. False if there is no news."""
        if not (dropped := [run for run in list(self.runs.unclaimed) if run.execution.dropped]):
            return False
        news = sorted((run for run in dropped if not run.announced), key=lambda run: run.cell.id)
        if news:
            self.runs.await_drops()
        for line in describe_drops(run.execution for run in news if run.execution.dropped):
            self.screen.say(line)
        for run in dropped:
            if run.execution.dropped:  # Or it began just before the word to drop it came.
                run.announced = True
                self.runs.forget_if_done(run)
        return bool(news)


def _holding_up(awaited: Sequence[int], membership: Membership) -> str:
    seats = membership.seats
    # A new kernel takes seconds to start, so it is no cause for advice.
    if silent := [rank for rank in awaited if rank < len(seats) and seats[rank].formed]:
        return (
            f"… forming the group: waiting for {name_with_hosts(silent, membership.host_names)}. "
            f"If it is frozen, `%dist_restart --ranks {format_ranks(silent)}` restarts it and "
            f"`%dist_remove {format_ranks(silent)}` goes on without it; both discard its variables."
        )
    starting = membership.ranks_in("starting")
    if awaited and starting and membership.in_group:
        return f"… waiting for {name_with_hosts(starting, membership.host_names)} to start."
    return ""
