"""`%dist_wait` and `%dist_interrupt`: following and stopping the cells that nobody waits for."""

from nbdist.cluster import status
from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.diagnosis import without_colour
from nbdist.cluster.queueing import name_cells
from nbdist.cluster.runs import Run
from nbdist.errors import NbdistError, RemoteError


def wait(host: ClusterHost) -> Run | None:
    """Returns the last one that ran."""
    host.check_open()
    runs, last = host.runs.awaiting_wait(), None
    if not runs and not host.say_drops():
        host.screen.say("Nothing is running.")
    try:
        for run in runs:
            if not run.execution.dropped:
                if len(runs) > 1:
                    host.screen.say(f"Cell {run.cell.number}: {run.cell.title}".rstrip(": "))
                _follow(host, last := run)
    finally:
        host.say_drops()
        if rest := [run.cell for run in host.runs.awaiting_wait() if run is not last]:
            host.screen.say(f"Another %dist_wait shows {name_cells(rest)}.")
    return last


def _follow(host: ClusterHost, run: Run) -> None:
    try:
        with host.feature_of(run), host.ending(run):
            host.follow(run)
    except NbdistError:
        host.runs.forget_if_done(run)
        raise
    host.runs.forget_if_done(run)


def interrupt(host: ClusterHost) -> None:
    host.check_open()
    unfinished = host.runs.queue()
    host.runs.drop_queue("%dist_interrupt emptied it")
    errands = status.stop_errands(host)
    if errands or not unfinished:
        host.screen.say("\n".join(errands) or "Nothing is running.")
    runs = [run for run in unfinished if not run.execution.dropped]
    for run in runs[1:]:
        host.runs.stop(run)
    try:
        for run in runs:
            if run.done and not run.stopping and not run.execution.failed:
                continue  # It has just ended by itself, and is left for %dist_wait.
            lines = host.follower(run).stop()
            if not run.done:
                raise RemoteError(without_colour("\n".join(lines)), sorted(run.execution.running))
            host.screen.say("\n".join([f"Stopped cell {run.cell.number}.", *lines]))
    finally:
        host.say_drops()
