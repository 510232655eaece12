"""Putting a cell's trouble into words: the cause first, then what it did to the others. Pure."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbdist.cluster.execution import Execution
from nbdist.cluster.membership import Membership
from nbdist.errors import RemoteError
from nbdist.output.merge import label
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import CellFault, Died
from nbdist.protocol.reports import Recovery, Wait
from nbdist.ranks import format_ranks, group_equal, name_ranks, name_with_hosts
from nbdist.wording import counted

SLOW_SECONDS = 3
_FULL_TRACEBACKS = 3
_LAST_LINES = 12
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Advice:
    """Remedies that are not the core's to know. Each is a sentence or two, or ""."""

    for_fault: Callable[[list[int], CellFault], str] = lambda ranks, fault: ""
    for_left_behind: Callable[[Collection[int], Collection[int]], str] = lambda finished, lost: ""
    for_differing_model: Callable[[str], str] = lambda name: ""
    for_empty_ranks: str = ""  # This and the next two are clauses.
    for_fresh_kernel: str = ""
    for_whole_output: Callable[[int], str] = lambda cell: ""
    for_earlier_output: str = ""
    for_full_queue: str = ""


def describe_replacement(advice: Advice) -> str:
    news = "A fresh, empty kernel takes its place; the other ranks keep their variables"
    return ", and ".join(filter(None, [news, advice.for_fresh_kernel]))


def _who(ranks: Iterable[int], hosts: Mapping[int, Host]) -> str:
    return name_with_hosts(ranks, {rank: host.name for rank, host in hosts.items()})


def describe_death(ranks: Iterable[int], death: Died, hosts: Mapping[int, Host]) -> str:
    lines = [f"{_who(ranks, hosts)} {death.how}."]
    last = death.last_output.strip().splitlines()
    if last:
        lines += ["Its last output:", *(f"  {line}" for line in last[-_LAST_LINES:])]
    return "\n".join(lines)


def describe_gone(ranks: Iterable[int], hosts: Mapping[int, Host]) -> str:
    return (
        f"{_who(ranks, hosts)}: the machine is gone or out of reach. It rejoins by "
        "itself when it is back; start `nbdist worker` there again if that has ended. "
        "Meanwhile --ranks runs cells on the others."
    )


def why_not_idle(ranks: Sequence[int], membership: Membership, ahead: Collection[int] = ()) -> str:
    """What keeps these ranks from taking a cell, or "". It may wait for the cells `ahead`."""
    hosts, seats = membership.hosts, membership.seats
    busy = membership.ranks_in("busy", among=ranks)
    if busy := [rank for rank in busy if seats[rank].cells[-1].id not in ahead]:
        cell, *queued = seats[busy[0]].cells
        may_queue = queued and not ahead
        rest = f", with {counted(len(queued), 'more cell')} queued" if queued else ""
        return (
            f"{_who(busy, hosts)}: still busy with cell {cell.number}{rest}. "
            "%dist_wait follows it, %dist_interrupt stops it, and "
            f"`%dist_restart --ranks {format_ranks(busy)}` is the last resort."
            f"{' With --background, a cell joins the queue.' if may_queue else ''}"
        )
    if gone := membership.ranks_in("gone", among=ranks):
        return describe_gone(gone, hosts)
    if ended := membership.ranks_in("starting", "dead", among=ranks):
        return f"{_who(ended, hosts)} has just ended, so nothing ran: run the cell again."
    return ""


def describe_wait(wait: Wait) -> str:
    waiting = f"waiting for {name_ranks(wait.ranks)}" if wait.ranks else "moving data"
    return f"{waiting} in {wait.operation} ({wait.where})"


def progress_note(
    execution: Execution, hosts: Mapping[int, Host], unreachable: Collection[int]
) -> str:
    """What a cell that is still running is held up by, or ""."""
    lines = []
    running, ends = execution.running, dict(execution.ends)
    faults = {
        rank: _headline(end.fault) for rank, end in ends.items() if end.fault and end.is_cause
    }
    faults |= {rank: death.how for rank, death in dict(execution.deaths).items()}
    for ranks, headline in group_equal(faults):
        lines.append(f"… {name_ranks(ranks)}: {headline}; still running: {name_ranks(running)}")
    if away := running.intersection(unreachable):
        lines.append(
            f"… {_who(away, hosts)}: out of reach. If its worker still runs, the cell "
            "goes on there, and its output follows when the link is back. Stop gives up."
        )
    slow = {
        rank: describe_wait(wait)
        for rank, wait in dict(execution.waits).items()
        if wait and wait.ranks and wait.seconds >= SLOW_SECONDS and rank not in away
    }
    lines += [f"… {name_ranks(ranks)}: {text}" for ranks, text in group_equal(slow)]
    return "\n".join(lines) if running else ""


def failure(
    execution: Execution,
    hosts: Mapping[int, Host],
    advice: Advice,
    recoveries: Mapping[int, Recovery],
) -> RemoteError:
    """For a cell that ended by itself, badly."""
    lines, culprits = _causes(execution, hosts, advice)
    if execution.running:
        lines.insert(0, describe_gone(execution.running, hosts))
    released = {
        rank: end.group.released
        for rank, end in execution.ends.items()
        if end.fault and end.group.released and not end.is_cause
    }
    if lines:
        lines += [f"{label(ranks)} {text}" for ranks, text in group_equal(released)]
    else:  # Nobody raised: some rank just never came, and the waiting ranks know which.
        faults = {rank: end.fault for rank, end in execution.ends.items() if end.fault}
        lines = _tracebacks(faults, hosts, advice)
    lines += _aftermath(execution, hosts, advice, recoveries)
    return _error(lines, culprits | execution.running or released.keys())


def went_on_without(execution: Execution, hosts: Mapping[int, Host], advice: Advice) -> str:
    """For a cell whose only trouble is ranks that the others left behind; else ""."""
    lost, ends = execution.running.union(execution.deaths), execution.ends.values()
    if not (lost and ends) or any(
        end.fault or end.group.error or not lost.issubset(end.group.left_behind) for end in ends
    ):
        return ""
    lines = [describe_death([r], death, hosts) for r, death in sorted(execution.deaths.items())]
    if execution.running:
        lines.append(describe_gone(execution.running, hosts))
    if not execution.cell.note:  # Otherwise its feature says what to do.
        lines.append(advice.for_left_behind(execution.ends, lost))
    return "\n".join(lines)


def interruption(
    execution: Execution,
    hosts: Mapping[int, Host],
    advice: Advice,
    unreachable: Collection[int],
    recoveries: Mapping[int, Recovery],
) -> list[str]:
    """For a cell that Stop or a time limit ended, or tried to."""
    lines, _ = _causes(execution, hosts, advice)
    places = {
        rank: end.fault.message
        for rank, end in execution.ends.items()
        if end.fault and end.outcome == "stopped" and end.fault.message
    }
    lines += [f"{label(ranks)} stopped at {place}" for ranks, place in group_equal(places)]
    if away := execution.running.intersection(unreachable):
        lines.append(
            f"{_who(away, hosts)}: out of reach. The cell stops there when the link is back."
        )
    if stuck := execution.running - away:
        lines.append(
            f"{_who(stuck, hosts)} will not stop: perhaps in a native "
            "call, or catching KeyboardInterrupt. %dist_wait waits for it, and "
            f"`%dist_restart --ranks {format_ranks(stuck)}` restarts it alone, "
            "without its variables."
        )
    return lines + _aftermath(execution, hosts, advice, recoveries)


def timed_out(seconds: float, lines: list[str], ranks: Iterable[int]) -> RemoteError:
    return _error([f"The cell was stopped by its --timeout of {seconds:g} s.", *lines], ranks)


def without_colour(text: str) -> str:
    return _COLOURS.sub("", text)


def _error(lines: list[str], ranks: Iterable[int]) -> RemoteError:
    text = "\n".join(lines)
    return RemoteError(without_colour(text), sorted(ranks), f"RemoteError: {text}")


def _causes(
    execution: Execution, hosts: Mapping[int, Host], advice: Advice
) -> tuple[list[str], set[int]]:
    ends = execution.ends
    lines = [
        describe_death([rank], death, hosts) for rank, death in sorted(execution.deaths.items())
    ]
    faults = {rank: end.fault for rank, end in ends.items() if end.fault and end.is_cause}
    lines += _tracebacks(faults, hosts, advice)
    unseen = {
        rank: end.group.error for rank, end in ends.items() if end.group.error and not end.fault
    }
    lines += [f"{_who(ranks, hosts)}: {text}" for ranks, text in group_equal(unseen)]
    if broken := [rank for rank, end in sorted(ends.items()) if end.broken_cuda]:
        lines.append(
            f"{_who(broken, hosts)}: the CUDA context is broken, so every later CUDA "
            f"call there fails. `%dist_restart --ranks {format_ranks(broken)}` mends it, without "
            "its variables."
        )
    return lines, {*execution.deaths, *faults, *unseen}


def _tracebacks(
    faults: Mapping[int, CellFault], hosts: Mapping[int, Host], advice: Advice
) -> list[str]:
    lines = []
    alike = group_equal({rank: (fault.name, fault.message) for rank, fault in faults.items()})
    for position, (ranks, _) in enumerate(alike):
        fault, who = faults[ranks[0]], _who(ranks, hosts)
        if position >= _FULL_TRACEBACKS:
            lines.append(f"{who} raised {_headline(fault)}")
        elif fault.traceback.startswith(f"{fault.name}: "):
            lines.append(f"{who} raised {fault.traceback}")
        else:
            lines += [f"{who} raised {_headline(fault)}", fault.traceback.strip("\n")]
        if position < _FULL_TRACEBACKS and (hint := advice.for_fault(ranks, fault)):
            lines.append(hint)
    return lines


def _headline(fault: CellFault) -> str:
    first = fault.message.strip().partition("\n")[0][:200]
    return f"{fault.name}: {first}" if first else fault.name


def _aftermath(
    execution: Execution,
    hosts: Mapping[int, Host],
    advice: Advice,
    recoveries: Mapping[int, Recovery],
) -> list[str]:
    touched = {
        r: end.group.half_written for r, end in execution.ends.items() if end.group.half_written
    }
    lines = [
        f"{label(ranks)} may be half written: {'; '.join(tensors)}"
        for ranks, tensors in group_equal(touched)
    ]
    return lines + describe_recovery(recoveries, hosts, advice)


def describe_recovery(
    recoveries: Mapping[int, Recovery], hosts: Mapping[int, Host], advice: Advice
) -> list[str]:
    """What the user must do about the models before training on; usually nothing."""
    problems = {rank: it.problems for rank, it in recoveries.items() if it.problems}
    lines = [
        f"{_who(ranks, hosts)}: {problem}"
        for ranks, alike in group_equal(problems)
        for problem in alike
    ]
    checksums = {rank: recovery.checksums for rank, recovery in recoveries.items()}
    for name in sorted({name for models in checksums.values() for name in models}):
        versions = group_equal(
            {r: models[name] for r, models in checksums.items() if name in models}
        )
        if len(versions) > 1:
            sides = " against ".join(name_ranks(ranks) for ranks, _ in versions)
            weights = {version.weights for _, version in versions}
            what = "weights" if len(weights) > 1 else "optimizer states"
            model = f"`{name}`" if name.isidentifier() else "a DDP model inside another object"
            remedy = advice.for_differing_model(name)
            lines.append(f"The {what} of {model} now differ: {sides}. {remedy}".rstrip())
    return lines
