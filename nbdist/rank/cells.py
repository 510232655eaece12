"""Running a cell, and stopping it."""

import contextlib
import ctypes
import os
import re
import sys
import threading
import time
import traceback
from functools import partial
from types import FrameType

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult

from nbdist.errors import NbdistError
from nbdist.group.callsite import thread_frames
from nbdist.net.dispatcher import Caller, result_of
from nbdist.protocol import messages as m
from nbdist.protocol.reports import Cell, GroupReport, Outcome
from nbdist.rank import cuda_context, tracebacks
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.cell_environment import CellEnvironment
from nbdist.rank.children import Children, end_closing_pools, interrupt_programs
from nbdist.rank.errands import Errands
from nbdist.rank.jobs import Jobs
from nbdist.rank.kernel import RankKernel
from nbdist.rank.main_thread import MainThread
from nbdist.rank.origins import Origins
from nbdist.rank.printing import PrintSender, flush_streams
from nbdist.rank.seating import Seating
from nbdist.rank.stop import INSIST_SECONDS, Interrupts
from nbdist.rank.turns import Turns

_ACTIVITY_SECONDS = 0.5
_PATIENCE_SECONDS = 1
_POST_MORTEM = re.compile(r"\s*%(debug|tb)\b|.*\b(pm|post_mortem)\(", re.DOTALL)
_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


class CellRunner:
    def __init__(
        self,
        link: AgentLink,
        kernel: RankKernel,
        main: MainThread,
        seating: Seating,
        prints: PrintSender,
        origins: Origins,
        marker: bytes,
    ) -> None:
        self._link, self._kernel, self._seating = link, kernel, seating
        self._prints, self._origins, self._marker = prints, origins, marker
        self._main, self.interrupts = main, Interrupts(main)
        self.errands = Errands(link, main, self.interrupts)
        self.jobs, self.children = Jobs(), Children()
        self._environment = CellEnvironment(seating)
        self._lock = threading.Lock()  # So that a Stop meant for one cell never hits the next.
        self._stopped_cell = 0
        self._queued_cell = 0  # It has arrived, and waits for the main thread.
        self._started = 0.0
        self._last_activity: m.Activity | None = None
        self._native_streams = os.dup(1), os.dup(2)  # The user may redirect the originals.

        self._shell = kernel.shell
        self._shell.around_statement = self.interrupts.allowed
        self._shell.skip_traceback = self._reports_without_traceback
        kernel.prompt = self._prompt

        self.turns = Turns(link, seating, self._queue)
        link.dispatcher.on(m.Execute, lambda it, _: self.turns.add(it))
        link.dispatcher.on(m.Drop, self._drop)
        link.dispatcher.on(m.Interrupt, self._interrupt)
        link.dispatcher.serve(m.GetStack, lambda _: self._stack())
        link.loop.every(_ACTIVITY_SECONDS, self._report_activity)

    def _queue(self, execute: m.Execute) -> None:
        self._queued_cell = execute.cell.id
        self._main.post(partial(self._run, execute))
        self._link.loop.after(_PATIENCE_SECONDS, partial(self._explain_delay, execute.cell.id))

    def _explain_delay(self, cell: int) -> None:
        if self._queued_cell != cell:
            return
        if errand := self.errands.current:
            self._link.send(m.Text(cell, "stderr", f"[Waiting for {errand}. Stop ends it.]\n"))
        else:
            self._link.loop.after(_PATIENCE_SECONDS, partial(self._explain_delay, cell))

    async def _run(self, execute: m.Execute) -> None:
        cell, world = execute.cell, self._seating.formed_world()
        self._origins.enter(cell.id)
        self.errands.make_way_for_cell()
        self.children.begin_cell()
        if not _POST_MORTEM.match(execute.code):
            self._main.release_errors()
        self._shell.tracebacks = []
        self.interrupts.reset()
        self._started = time.time()
        error: BaseException | None = None
        end = m.CellEnd(cell.id, "finished")
        try:
            with self._lock:
                self._queued_cell = 0
                if world:
                    world.begin_cell(cell)
                self._main.cell = cell
            if self._is_stopping():
                raise KeyboardInterrupt
            with self._environment.of_cell(execute.solo), contextlib.ExitStack() as stack:
                for around in self._main.around_cell:
                    stack.enter_context(around(cell))
                error = await self._run_in_shell(execute, end)
        except BaseException as escaped:
            error = escaped
        self.interrupts.reset()
        outcome: Outcome = "finished" if error is None else "raised"
        if self._is_stopping() and error is not None:
            outcome = "stopped"
        end.outcome = outcome
        try:
            if error is not None and cuda_context.is_broken():
                end.broken_cuda = True
                self._link.send(m.BrokenCuda())
            shown = self._take_traceback(error)
            if world:
                end.group, end.lost = world.end_cell(outcome), world.lost_peers()
            if error is not None:
                self._main.errors.append(error)
                end.fault = (
                    tracebacks.stop_of(error)
                    if outcome == "stopped"
                    else tracebacks.fault_of(error, shown)
                )
            if error is not None and outcome == "stopped":
                self.children.end_awaited(it for it, _ in traceback.walk_tb(error.__traceback__))
            end.lingering = self._origins.lingers(cell.id, own_tasks=2)
        except Exception:
            end.group = GroupReport(error=traceback.format_exc())
        self._finish(cell, end)

    async def _run_in_shell(self, execute: m.Execute, end: m.CellEnd) -> BaseException | None:
        shell, result = self._shell, None
        shell.execution_count = execute.cell.number
        self._kernel.set_parent([], self._kernel.session.msg("execute_request"))
        try:
            if execute.job:
                result = self._run_job(execute.job, end)
            else:
                result = await self._run_code(execute.code)
        finally:
            shell.events.trigger("post_execute")
            shell.events.trigger("post_run_cell", result)
            getattr(shell.history_manager, "outputs", {}).clear()
        return result.error_before_exec or result.error_in_exec

    async def _run_code(self, code: str) -> ExecutionResult:
        try:
            transformed, failure = self._shell.transform_cell(code), None
        except Exception:
            transformed, failure = code, sys.exc_info()
        return await self._shell.run_cell_async(
            code, store_history=True, transformed_cell=transformed, preprocessing_exc_tuple=failure
        )

    def _run_job(self, job: bytes, end: m.CellEnd) -> ExecutionResult:
        shell, result = self._shell, ExecutionResult(ExecutionInfo("", False, False, True, None))
        shell.events.trigger("pre_execute")
        shell.events.trigger("pre_run_cell", result.info)
        # From a frame of this cell: the group names a call's place and its tensors by that frame.
        call = compile("job()", shell.compile.cache("job()", shell.execution_count), "eval")
        try:
            with shell.builtin_trap, self.interrupts.allowed():
                end.result = eval(call, shell.user_ns, {"job": partial(self.jobs.run, job)})
        except BaseException as error:
            result.error_in_exec = error
            shell.showtraceback()
        return result

    def _take_traceback(self, error: BaseException | None) -> list[str]:
        """That of `error`. Others, such as a failed `%run`'s or `__repr__`'s, become output."""
        drawn, self._shell.tracebacks = self._shell.tracebacks, []
        own: list[str] = []
        for shown, lines in drawn:
            if shown is error or (isinstance(error, SyntaxError) and type(shown) is type(error)):
                own = lines
            else:
                self._main.errors.append(shown)
                self._prints.write("stderr", "\n".join(lines) + "\n")
        return own

    def _finish(self, cell: Cell, end: m.CellEnd) -> None:
        with self._lock:
            self._main.cell = None
        flush_streams()
        self._prints.flush()
        _C_LIBRARY.fflush(None)
        for descriptor in self._native_streams:
            with contextlib.suppress(OSError):
                os.write(descriptor, self._marker)
        try:
            self._link.send(end)
        except NbdistError as unsendable:
            fault = m.CellFault("NbdistError", str(unsendable), "")
            self._link.send(end := m.CellEnd(end.cell, "raised", fault))
        self.turns.on_end(cell, end)

    def _reports_without_traceback(self) -> bool:
        in_cell = self._main.cell is not None  # Elsewhere, the traceback is the only report.
        return self._is_stopping() or (in_cell and tracebacks.explains_itself(sys.exception()))

    def _is_stopping(self) -> bool:
        return self._main.cell is not None and self._main.cell.id == self._stopped_cell

    def _drop(self, drop: m.Drop, caller: Caller) -> None:
        if not self.turns.drop(drop.cell, drop.why) and self.turns.has_let_through(drop.cell):
            self._interrupt(m.Interrupt(drop.cell), caller)

    def _interrupt(self, interrupt: m.Interrupt, _: Caller) -> None:
        self._link.send(m.InterruptSeen())
        if interrupt.cell < self._stopped_cell:  # The queue had moved on before Stop came.
            return
        with self._lock:
            self._stopped_cell = interrupt.cell
            if self._is_stopping():
                self.interrupts.request()
                if world := self._seating.formed_world():
                    world.abort()
            elif self._queued_cell == interrupt.cell:
                self.errands.stop()
        self._link.loop.after(INSIST_SECONDS, partial(self._insist, interrupt.cell))

    def _insist(self, cell: int) -> None:
        with self._lock:
            if self._queued_cell == cell:
                self.errands.clear_the_way()
            elif self._main.cell is None or self._main.cell.id != cell:
                return
            elif self.interrupts.went_unheard:
                interrupt_programs(self._started)
                self.children.end_awaited(_main_stack())  # On Windows, `join` is deaf to Stop.
                self.interrupts.request()
            else:
                end_closing_pools(_main_stack())
        self._link.loop.after(INSIST_SECONDS, partial(self._insist, cell))

    def _prompt(self, text: str, password: bool) -> str:
        self._prints.flush()
        return result_of(self._link.call(m.Prompt(text, password)))

    def _report_activity(self) -> None:
        cell, world = self._main.cell, self._seating.formed_world()
        if cell is None or world is None:
            return
        activity = m.Activity(cell.id, world.waiting(), world.lost_peers())
        if activity != self._last_activity:
            self._last_activity = activity
            self._link.send(activity)

    def _stack(self) -> str:
        frames = traceback.extract_stack(_main_frame())
        places = map(tracebacks.place, tracebacks.from_users_code(frames))
        return "\n".join(places) or "between statements"


def _main_frame() -> FrameType:
    return thread_frames()[threading.main_thread().ident or 0]


def _main_stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(_main_frame())]
