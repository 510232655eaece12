"""A cell's unfinished calls: which one it waits for, and how they end. All need the lock."""

import time

from nbdist.group.coordinator import SLICE, Coordinator
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.rules.calls import CellRun, Stage
from nbdist.group.rules.matcher import Matcher
from nbdist.machine import clock
from nbdist.protocol.reports import GroupReport, Wait
from nbdist.ranks import name_ranks

_UNWIND_SECONDS = 5  # How long a cancelled call may take to let go of its tensors.


def current_wait(matcher: Matcher, run: CellRun) -> Wait | None:
    call = run.blocked.call if run.blocked else None
    if call is None or call.stage is Stage.PREPARING:
        # It is behind another call, or waits where we cannot see: on a future or a thread.
        pending = (
            other
            for other in matcher.calls.values()
            if (other.is_collective and other.cell is run)
            or (other.thread and other.thread not in run.older_threads)
        )
        call = next(pending, None)
    if call is None or call.stage is Stage.DONE:
        return None
    operation = call.kind
    if strays := matcher.called_from_thread(call):
        operation += f" (which cannot pair with the call in a thread of {name_ranks(strays)})"
    since = run.blocked.since if run.blocked else call.called
    return Wait(operation, call.missing(), call.where, clock.now() - since)


def _any_unfinished(matcher: Matcher, run: CellRun) -> bool:
    return bool(run.callbacks) or any(
        call.cell is run and (call.is_collective or call.fault) for call in matcher.calls.values()
    )


def await_all(coordinator: Coordinator, run: CellRun) -> bool:
    """Its collectives and their callbacks. False if the cell was stopped."""
    matcher = coordinator.matcher
    if _any_unfinished(matcher, run):
        blocked = coordinator.block(None)
        while _any_unfinished(matcher, run) and not run.ended:
            if held_interrupts.pending():
                run.ended = matcher.stopped()
            coordinator.sleep(SLICE)
        coordinator.unblock(blocked)
    return not run.ended


def await_unwinding(coordinator: Coordinator, run: CellRun) -> None:
    deadline = time.monotonic() + _UNWIND_SECONDS
    while _any_unfinished(coordinator.matcher, run) and time.monotonic() < deadline:
        coordinator.sleep(SLICE)


def report_on(run: CellRun, knows_of_a_fault: bool) -> GroupReport:
    unseen = next((call for call in run.unseen if not call.seen), None)
    error = "" if knows_of_a_fault or not unseen else str(unseen.error())
    released = run.released
    return GroupReport(
        error=error,
        released=released.summary() if released else "",
        released_by=released.fault.ranks if released and released.fault else (),
        half_written=tuple(dict.fromkeys(run.half_written)),
    )
