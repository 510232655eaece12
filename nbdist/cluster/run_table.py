"""The cells that are running or lately ran, and the queue of background cells."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from nbdist.cluster import queueing
from nbdist.cluster.diagnosis import Advice, describe_death, describe_recovery, why_not_idle
from nbdist.cluster.execution import Execution
from nbdist.cluster.membership import Member
from nbdist.cluster.messenger import Messenger
from nbdist.cluster.repairs import models_to_repair
from nbdist.cluster.roster_events import Admit, CellBegan, CellEnded, Notify, RankEnded, Resized
from nbdist.cluster.runs import Run, Solo, Work
from nbdist.cluster.server import Server
from nbdist.errors import NbdistError
from nbdist.machine.folders import log_folder
from nbdist.net.dispatcher import Caller
from nbdist.output.cell_output import CellOutput
from nbdist.output.logs import RankLogs
from nbdist.protocol import messages as m
from nbdist.protocol.encoding import Job, Message, pack
from nbdist.protocol.reports import Cell

_RUNS_KEPT = 32  # To show again, and for threads that outlive their cell.
_UNCLAIMED_KEPT = 2 * queueing.MAX_QUEUED
_DROP_SECONDS = 1
_NOTICE_LINES = 12


class RunTable:
    def __init__(self, server: Server, messenger: Messenger) -> None:
        self.logs = RankLogs(log_folder())
        self.unclaimed: list[Run] = []  # Nobody is following these.
        self.notices: deque[str] = deque()  # To be said before the next command.
        self.latest: Run | None = None
        self._server, self._messenger = server, messenger
        self._runs: dict[int, Run] = {}
        self._last_id = 0
        server.listen(Admit, lambda it: self._adopt(it.member))
        server.listen(RankEnded, self._on_loss)
        server.listen(Notify, lambda it: self.notices.append(it.text))
        server.listen(Resized, self._on_resize)
        server.dispatcher.on(m.Begin, self._on_begin)
        server.dispatcher.on(m.CellEnd, self._on_end)
        server.dispatcher.on(m.Unshown, self._on_unshown)
        server.loop.every(1, self.logs.flush)

    def prepare(
        self,
        number: int,
        ranks: list[int],
        work: Work,
        capture: bool = False,
        note: Message | None = None,
    ) -> Run:
        self._last_id = max(self._last_id + 1, time.time_ns() // 1000)
        together = isinstance(work, Solo) and work.together
        keep_going = isinstance(work, Solo) and work.keep_going
        packed = pack(note) if note else b""
        cell = Cell(
            self._last_id,
            number,
            tuple(ranks),
            capture,
            together,
            note=packed,
            keep_going=keep_going,
        )
        return self._new_run(cell, ranks)

    def begin(self, run: Run, work: Work) -> None:
        self._server.loop.post(lambda: self._begin(run, work))

    def begin_unfollowed(self, run: Run, work: Work, title: str) -> None:
        """At once, or behind the unfinished cells on its ranks."""

        def begin() -> None:
            ahead = self.ahead_of(run.cell.ranks)
            after = tuple(it.cell.id for it in ahead)
            cell = replace(run.cell, background=True, after=after, title=title)
            cell = replace(cell, outlasts_loss=queueing.outlasts_loss(cell, ahead))
            run.execution.cell, run.execution.waiting = cell, frozenset(after and cell.ranks)
            self._begin(run, work, {it.cell.id: tuple(it.running) for it in ahead})
            if run.refusal:
                raise run.refusal
            self.leave_for_wait(run)

        self._server.do(begin)

    def why_cannot_queue(self, ranks: Sequence[int]) -> str:
        remedy = self._server.advice.for_full_queue
        queueing.check_room(self._unfinished(), remedy)
        ahead = [it.cell.id for it in self.ahead_of(ranks)]
        return why_not_idle(ranks, self._server.membership, ahead)

    def ahead_of(self, ranks: Sequence[int]) -> list[Execution]:
        """Those that a background cell on these ranks would wait for."""
        return queueing.ahead_of(ranks, [it.execution for it in self.queue() if not it.stopping])

    def stop(self, run: Run, only_absent: bool = False) -> None:
        """With `only_absent`, it has ended on all the ranks in reach, so this is a loss."""
        run.stopping = run.announced = True
        self._server.loop.post(lambda: self._stop(run, only_absent))

    def drop_queue(self, why: str) -> None:
        self._server.do(lambda: self._drop(self._unfinished(), why))

    def await_drops(self) -> None:
        """A rank counts as busy until it has confirmed that it dropped a cell."""
        deadline = time.monotonic() + _DROP_SECONDS
        while time.monotonic() < deadline and any(
            run.execution.dropped
            and self._server.membership.ranks_in("busy", among=run.execution.running)
            for run in self.queue()
        ):
            time.sleep(0.005)

    def leave_for_wait(self, run: Run) -> None:
        if run not in self.unclaimed:
            self.unclaimed.append(run)
        done = [it for it in self.unclaimed if it.done]
        if len(self.unclaimed) > _UNCLAIMED_KEPT and done:
            oldest = min(done, key=lambda it: bool(it.cell.note))
            self.forget_if_done(oldest)
            self.notices.append(
                f"%dist_wait keeps {_UNCLAIMED_KEPT} cells, and will no longer show cell "
                f"{oldest.cell.number}. Its output is in {log_folder()}"
            )

    def forget_if_done(self, run: Run) -> None:
        """`%dist_wait` need not show it, even after the notebook restarts."""
        if run.done and run in self.unclaimed:
            with suppress(ValueError):  # Both threads may get here.
                self.unclaimed.remove(run)
            for member in self._server.membership.machines:
                self._messenger.send_agent(member, m.Shown(run.cell.id))

    def awaiting_wait(self) -> list[Run]:
        """The runs that nobody is following, in order, less those dropped or passed over."""
        runs = (
            it for it in list(self.unclaimed) if not (it.execution.dropped or it.is_passed_over)
        )
        return sorted(runs, key=lambda run: run.cell.id)

    def queue(self) -> list[Run]:
        """The runs that are running or waiting, in order."""
        return [run for run in self.kept() if not run.done]

    def kept(self) -> list[Run]:
        """The oldest first."""
        return sorted(self._runs.copy().values(), key=lambda run: run.cell.id)

    def find(self, cell: int) -> Run | None:
        return self._runs.get(cell)

    def run_on(self, rank: int) -> Run | None:
        """The one that the rank is running."""
        cell = self._server.membership.seats[rank].cell
        run = self._runs.get(cell.id) if cell else None
        return run if run and rank not in run.execution.waiting else None

    def report_recovery_later(self, run: Run) -> None:
        """For answers that nobody is waiting for: what they say becomes a notice."""

        def lines() -> list[str]:
            server = self._server
            return describe_recovery(run.recovered(), server.membership.hosts, server.advice)

        said = set(lines() if run.done else ())

        def report(_: object) -> None:
            if all(answer.done() for answer in run.recoveries.values()):
                for line in lines():
                    if line not in said:
                        said.add(line)
                        self.notices.append(line)

        for answer in run.recoveries.values():
            answer.add_done_callback(report)

    # The rest runs on the I/O thread.

    def _new_run(self, cell: Cell, running: list[int]) -> Run:
        execution = Execution(cell, frozenset(running))
        leader = execution.leader if cell.together else None
        return Run(execution, CellOutput(cell.ranks, self.logs.path, leader))

    def _begin(self, run: Run, work: Work, awaited: Mapping[int, tuple[int, ...]] = {}) -> None:
        cell = run.cell
        try:
            if obstacle := why_not_idle(cell.ranks, self._server.membership, cell.after):
                raise NbdistError(obstacle)
            work, solo = (work.work, True) if isinstance(work, Solo) else (work, False)
            code, job = ("", pack(work, exact=True)) if isinstance(work, Job) else (work, b"")
            self._messenger.send(cell.ranks, m.Execute(cell, code, job, solo, dict(awaited)))
        except NbdistError as refusal:
            run.refusal = refusal
            run.execution.running = frozenset()
            self._finish(run)
            return
        self._register(run)
        self.latest = self.latest if cell.after else run
        self._server.tell(CellBegan(cell))

    def _stop(self, run: Run, only_absent: bool) -> None:
        if run.cell.id in self._runs:
            execution, why = run.execution, f"cell {run.cell.number} was stopped"
            behind = queueing.behind(run.cell, self._unfinished())
            self._drop([execution, *(self._dropped_by(run) if only_absent else behind)], why)
            self._messenger.send(execution.running - execution.waiting, m.Interrupt(run.cell.id))
            self._pass_over_if_stopped(run)
        else:  # Stopped before it was sent.
            run.execution.running = frozenset()
            self._finish(run)

    def _unfinished(self) -> list[Execution]:
        return [run.execution for run in self.queue()]

    def _dropped_by(self, run: Run) -> list[Execution]:
        return queueing.dropped_by(run.execution, self._unfinished())

    def _drop(self, executions: Sequence[Execution], why: str) -> None:
        """The ranks do so by themselves after a failure, but the notebook may know more."""
        for execution in executions:
            if execution.waiting and not execution.drop_reason:
                execution.drop_reason = execution.dropped or why
                self._messenger.send(execution.waiting, m.Drop(execution.cell.id, why))

    def _register(self, run: Run) -> None:
        self._runs[run.cell.id] = run
        spare = [old for old in self._runs.values() if old.done and old is not run]
        spare = [old for old in spare if old not in self.unclaimed]
        if len(spare) > _RUNS_KEPT:
            least = min(spare, key=lambda old: (old.lingering, old.has_something_to_show))
            del self._runs[least.cell.id]

    def recall(self, cell: Cell) -> Run:
        """The run of a cell that an agent remembers."""
        if (run := self._runs.get(cell.id)) is None:
            run = self._new_run(cell, [])
            run.done = run.recalled = True
            self._register(run)
        return run

    def _adopt(self, member: Member) -> None:
        """Take over the cells that a restarted notebook finds on its workers."""
        if (held := member.hello.held) is None:
            return
        self._last_id = max(self._last_id, held.last_cell)
        for slot, rank in zip(member.slots, member.ranks, strict=True):
            for cell in self._server.membership.seats[rank].cells:
                self._last_id = max(self._last_id, cell.id)
                run = self.recall(cell)
                run.execution.running |= {rank}
                run.done = False
                if cell in held.waiting.get(slot, ()):
                    run.execution.waiting |= {rank}
                else:
                    self.latest = run
                self.leave_for_wait(run)

    def _on_unshown(self, unshown: m.Unshown, _: Caller) -> None:
        run, rank = self.recall(unshown.cell), unshown.rank
        execution = run.execution
        if rank not in {*execution.running, *execution.ends, *execution.deaths}:
            if isinstance(unshown.end, m.Died):
                execution.deaths[rank] = unshown.end
            else:
                execution.ends[rank] = unshown.end
            self.leave_for_wait(run)

    def run_for(self, cell: int, rank: int) -> Run | None:
        """Where output belongs: in its own cell if that can still show it."""
        run = self._runs.get(cell)
        shown = run is not None and (not run.done or run.lingering)
        return run if shown else self.run_on(rank) or run

    def _on_begin(self, begin: m.Begin, caller: Caller) -> None:
        if run := self._runs.get(begin.cell.id):
            run.execution.on_begin(caller.rank)
            self.latest = run

    def _on_end(self, end: m.CellEnd, caller: Caller) -> None:
        run = self._runs.get(end.cell)
        self._server.tell(CellEnded(caller.rank, end.cell))
        if run and caller.rank in run.execution.running:
            if end.fault:
                self.logs.write(
                    caller.rank, run.cell.number, f"{end.fault.name}: {end.fault.message}\n"
                )
            run.execution.on_end(caller.rank, end)
            self._finish_if_over(run)

    def _on_loss(self, loss: RankEnded) -> None:
        runs = [run for run in self.queue() if loss.rank in run.execution.running]
        run = next((it for it in runs if loss.rank not in it.execution.waiting), None)
        if run and run in self.unclaimed and run.stopping and not run.announced:
            run.announced = True  # %dist_wait passes over a cell that was stopped.
            self.notices.append(_cut_short(run, loss, self._server.advice))
        why = f"rank {loss.rank} {loss.death.how.partition('. ')[0]}"
        for each in runs:
            if each is not run and not each.cell.outlasts_loss:
                self._drop([each.execution], why)
            self._drop(self._dropped_by(each), why)
            each.execution.on_death(loss.rank, loss.death)
            self._finish_if_over(each)
        if loss.is_news and (run is None or run.stopping):
            self.notices.append(
                describe_death([loss.rank], loss.death, {loss.rank: loss.member.host})
            )

    def _on_resize(self, change: Resized) -> None:
        """Late output goes on under the labels that its cell began with."""
        self.latest = None  # Its record ended with the old group.
        for run in self._runs.values():
            run.renumbered = {new: run.number_then(old) for old, new in change.numbers.items()}

    def _finish_if_over(self, run: Run) -> None:
        if trouble := run.execution.trouble:
            self._drop(self._dropped_by(run), trouble)
            is_dropped = any(end.dropped for end in run.execution.ends.values())
            if is_dropped and not run.cell.outlasts_loss:
                self._drop([run.execution], trouble)
        if run.execution.running:
            return
        failed = run.execution.failed and run.execution.has_begun
        uses = {rank: end.group.models for rank, end in run.execution.ends.items()}
        repairs = models_to_repair(uses, failed or run.stopping)
        if failed or repairs:
            # Also the ranks outside the cell, which may share a model with those in it.
            alive = self._server.membership.with_variables
            run.recoveries = self._messenger.call(alive, m.Recover(repairs))
            if not failed or run in self.unclaimed:
                self.report_recovery_later(run)
        if run.output.is_cut:
            self.logs.flush()  # The output is about to point to the log.
        self._finish(run)

    def _finish(self, run: Run) -> None:
        run.done = True
        self._pass_over_if_stopped(run)
        run.bell.put(None)

    def _pass_over_if_stopped(self, run: Run) -> None:
        if run.is_passed_over:
            self.forget_if_done(run)


def _cut_short(run: Run, loss: RankEnded, advice: Advice) -> str:
    number, lines = run.cell.number, run.output.text().splitlines()
    news = f"Background cell {number} was cut short, as rank {loss.rank} {loss.death.how}."
    if not lines:
        return news
    pointer = f"{advice.for_whole_output(number) or 'It has output'}, which ends:"
    return "\n".join([f"{news} {pointer}", *lines[-_NOTICE_LINES:]])
