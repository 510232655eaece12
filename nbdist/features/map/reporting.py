"""The words at a map's end."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.errors import NbdistError, RemoteError, Stopped
from nbdist.features.map.sweep import Failure, Sweep
from nbdist.ranks import name_with_hosts
from nbdist.wording import counted, first_few, format_duration

Trouble = NbdistError | Stopped | None

_FAILURES_SHOWN = 10


def summary(sweep: Sweep, seconds: float | None) -> str:
    """Of the latest command. `seconds` is None if the notebook did not see all of it."""
    done, counts = sweep.counts.total(), sorted(sweep.counts.items())
    took = "" if seconds is None else f" in {format_duration(seconds)}"
    shares = ", ".join(f"rank {rank} took {count:,}" for rank, count in counts)
    lines = [f"{counted(done, 'item')}{took}{': ' if shares else ''}{shares}."]
    if earlier := len(sweep.results) - done:
        lines.append(
            f"`{sweep.ticket.name}` also has the {counted(earlier, 'result')} from before."
        )
    if sweep.passed_on:
        lines.append(
            f"{counted(len(sweep.passed_on), 'item')} ran out of card memory, and went to the "
            "largest card."
        )
    return "\n".join(lines)


def faults(sweep: Sweep, hosts: Mapping[int, str]) -> list[str]:
    """For a map that was finished all the same, and so raises none of them."""
    return [
        f"The others took over from {name_with_hosts([rank], hosts)}, which failed: {fault}"
        for rank, fault in sorted(sweep.faults.items())
    ]


def error_for(sweep: Sweep, trouble: Trouble, hosts: Mapping[int, str], away: Sequence[str]) -> Any:
    """It names the items at fault. `away` says why machines may have more results."""
    failures = [it for it in sweep.failures if not all(item in sweep.results for item in it.items)]
    failures = sorted({tuple(it.items): it for it in failures}.values(), key=lambda it: it.items[0])
    has_traceback = isinstance(trouble, RemoteError) and not sweep.ticket.keep_going
    causes = [_cause(it, sweep, hosts, has_traceback) for it in failures[:_FAILURES_SHOWN]]
    if more := sum(len(it.items) for it in failures[_FAILURES_SHOWN:]):
        causes.append(f"{counted(more, 'more item')} failed.")
    head = "\n".join([*causes, *_what_is_kept(sweep, away)])
    error: Any
    if isinstance(trouble, Stopped):
        error = Stopped(f"{trouble}\n{head}")
    elif isinstance(trouble, RemoteError):
        drawn = "\n".join(trouble._render_traceback_()).removeprefix("RemoteError: ")
        error = RemoteError(f"{head}\n{trouble}", trouble.ranks, f"RemoteError: {head}\n{drawn}")
    elif trouble:
        error = NbdistError(f"{trouble}\n{head}")
    elif ranks := sorted({it.rank for it in failures if it.rank is not None}):
        error = RemoteError(head, ranks)
    else:
        error = NbdistError(head)
    error.results = sweep.as_list() if sweep.results else None
    error.failures = {item: it.error or it.how for it in failures for item in it.items}
    return error


def line_for_the_rest(sweep: Sweep, name: str) -> str:
    if line := sweep.ticket.line:
        return f"{line} --as {name} --rest"
    return f"the same call of map, with name={name!r} and rest=True"


def _what_is_kept(sweep: Sweep, away: Sequence[str]) -> list[str]:
    name, lines = sweep.ticket.name, [] if sweep.has_unreadable else ["No item was finished."]
    if sweep.results:
        lines = [f"Kept: {counted(len(sweep.results), 'result')}."]
        missing = list(map(str, sweep.missing()))
        lines[0] += f" None stands for the others, at {first_few(missing)}." if missing else ""
        place = f"`{name}`" if sweep.ticket.line else f"the cluster's results[{name!r}]"
        lines.append(f"The results are in {place}.")
        lines[1] += f" To finish the rest: {line_for_the_rest(sweep, name)}" if missing else ""
    if sweep.has_unreadable and not sweep.is_complete:
        lines.append(
            "What the notebook could not unpack is kept on disk. Once it can, this takes those "
            f"results without running their items again: {line_for_the_rest(sweep, name)}"
        )
    return lines + [
        f"{why}. If more results wait there, a later %dist_wait adds them." for why in away
    ]


def _cause(failure: Failure, sweep: Sweep, hosts: Mapping[int, str], has_traceback: bool) -> str:
    items, rank = failure.items, failure.rank
    if len(items) > 1:
        who = f"The batch of the items at {first_few(list(map(str, items)))}"
    elif sweep.items:
        value = " ".join(reprlib.repr(sweep.items[items[0]]).split())
        who = f"The item at index {items[0]} (value {value})"
    else:
        who = f"The item at index {items[0]}"
    if has_traceback and rank is not None:
        return f"{who} {failure.how}."
    where = "" if rank is None else f" On {name_with_hosts([rank], hosts)}"
    return f"{who} {failure.how}{'.' if where else ''}{where}: {failure.error}"
