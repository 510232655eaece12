"""Putting a cell's trouble into words: the cause first, then what it did to the others. Pure."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbdist.cluster.attendance import Attendance
from nbdist.cluster.execution import Execution
from nbdist.errors import RemoteError
from nbdist.output.merge import group_equal, label
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import CellEnd, CellFault, Died
from nbdist.protocol.reports import Recovery, Wait
from nbdist.ranks import format_ranks, name_ranks, name_with_hosts

SLOW_SECONDS = 3
_FULL_TRACEBACKS = 3
_LAST_LINES = 12
# How torch, Trainer, Accelerate, Lightning and peft say that a checkpoint is not there.
_NO_CHECKPOINT = re.compile(
    r"FileNotFoundError|No such file or directory|(directory|folder).* does not exist"
    r"|valid checkpoint|no file named|Can't find '|metadata is None"
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class ErrorContext:
    hosts: Mapping[int, Host]
    has_variable: Callable[[str], bool] = lambda name: False
    path_of_module: Callable[[str], str] = lambda name: ""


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


def why_not_idle(ranks: Sequence[int], attendance: Attendance) -> str:
    """What keeps these ranks from taking a cell, or ""."""
    hosts = attendance.hosts
    if busy := attendance.ranks_in("busy", among=ranks):
        cell = attendance.seats[busy[0]].cell
        return (
            f"{_who(busy, hosts)}: still busy with cell {cell and cell.number}. "
            "%dist_wait follows it, %dist_interrupt stops it, and "
            f"`%dist_restart --ranks {format_ranks(busy)}` is the last resort."
        )
    if gone := attendance.ranks_in("gone", among=ranks):
        return describe_gone(gone, hosts)
    if ended := attendance.ranks_in("starting", "dead", among=ranks):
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
        rank: _headline(end.fault) for rank, end in ends.items() if end.fault and is_cause(end)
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
    execution: Execution, context: ErrorContext, recoveries: Mapping[int, Recovery]
) -> RemoteError:
    """For a cell that ended by itself, badly."""
    lines, culprits = _causes(execution, context)
    if execution.running:
        lines.insert(0, describe_gone(execution.running, context.hosts))
    released = {
        rank: end.group.released
        for rank, end in execution.ends.items()
        if end.fault and end.group.released and not is_cause(end)
    }
    if lines:
        lines += [f"{label(ranks)} {text}" for ranks, text in group_equal(released)]
    else:  # Nobody raised: some rank just never came, and the waiting ranks know which.
        faults = {rank: end.fault for rank, end in execution.ends.items() if end.fault}
        lines = _tracebacks(faults, context)
    lines += _aftermath(execution, context.hosts, recoveries)
    return _error(lines, culprits | execution.running or released.keys())


def went_on_without(execution: Execution, hosts: Mapping[int, Host]) -> str:
    """For a cell whose only trouble is ranks that `nbdist.together` left behind; else ""."""
    lost, ends = execution.running.union(execution.deaths), execution.ends.values()
    if not (lost and ends) or any(
        end.fault or end.group.error or not lost.issubset(end.group.left_behind) for end in ends
    ):
        return ""
    lines = [describe_death([r], death, hosts) for r, death in sorted(execution.deaths.items())]
    if execution.running:
        lines.append(describe_gone(execution.running, hosts))
    lines.append(
        f"The cell finished on {name_ranks(execution.ends)}, with the trained model. To train "
        f"with {name_ranks(lost)} again, make the data, the model and the optimizer there alone "
        f"(--ranks {format_ranks(lost)}): the next pass of nbdist.together fills them."
    )
    return "\n".join(lines)


def interruption(
    execution: Execution,
    context: ErrorContext,
    unreachable: Collection[int],
    recoveries: Mapping[int, Recovery],
) -> list[str]:
    """For a cell that Stop or a time limit ended, or tried to."""
    lines, _ = _causes(execution, context)
    places = {
        rank: end.fault.message
        for rank, end in execution.ends.items()
        if end.fault and end.outcome == "stopped" and end.fault.message
    }
    lines += [f"{label(ranks)} stopped at {place}" for ranks, place in group_equal(places)]
    if away := execution.running.intersection(unreachable):
        lines.append(
            f"{_who(away, context.hosts)}: out of reach. "
            "The cell stops there when the link is back."
        )
    if stuck := execution.running - away:
        lines.append(
            f"{_who(stuck, context.hosts)} will not stop: perhaps in a native "
            "call, or catching KeyboardInterrupt. %dist_wait waits for it, and "
            f"`%dist_restart --ranks {format_ranks(stuck)}` restarts it alone, "
            "without its variables."
        )
    return lines + _aftermath(execution, context.hosts, recoveries)


def timed_out(seconds: float, lines: list[str], ranks: Iterable[int]) -> RemoteError:
    return _error([f"The cell was stopped by its --timeout of {seconds:g} s.", *lines], ranks)


def without_colour(text: str) -> str:
    return _COLOURS.sub("", text)


def _error(lines: list[str], ranks: Iterable[int]) -> RemoteError:
    text = "\n".join(lines)
    return RemoteError(without_colour(text), sorted(ranks), f"RemoteError: {text}")


def is_cause(end: CellEnd) -> bool:
    if end.fault is None or end.outcome == "stopped":
        return False
    # DDP and torch's C++ hand our exception on as a RuntimeError.
    wrapped = end.fault.name == "RuntimeError" and "CollectiveAbandoned" in end.fault.message
    return not (end.group.released and (wrapped or end.fault.name == "CollectiveAbandoned"))


def _causes(execution: Execution, context: ErrorContext) -> tuple[list[str], set[int]]:
    hosts, ends = context.hosts, execution.ends
    lines = [
        describe_death([rank], death, hosts) for rank, death in sorted(execution.deaths.items())
    ]
    faults = {rank: end.fault for rank, end in ends.items() if end.fault and is_cause(end)}
    lines += _tracebacks(faults, context)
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


def _tracebacks(faults: Mapping[int, CellFault], context: ErrorContext) -> list[str]:
    lines = []
    alike = group_equal({rank: (fault.name, fault.message) for rank, fault in faults.items()})
    for position, (ranks, _) in enumerate(alike):
        fault, who = faults[ranks[0]], _who(ranks, context.hosts)
        if position >= _FULL_TRACEBACKS:
            lines.append(f"{who} raised {_headline(fault)}")
        elif fault.traceback.startswith(f"{fault.name}: "):
            lines.append(f"{who} raised {fault.traceback}")
        else:
            lines += [f"{who} raised {_headline(fault)}", fault.traceback.strip("\n")]
        if position < _FULL_TRACEBACKS and (hint := _hint(ranks, fault, context)):
            lines.append(hint)
    return lines


def _headline(fault: CellFault) -> str:
    first = fault.message.strip().partition("\n")[0][:200]
    return f"{fault.name}: {first}" if first else fault.name


def _hint(ranks: list[int], fault: CellFault, context: ErrorContext) -> str:
    rank = ranks[0]
    if (host := context.hosts.get(rank)) is None:  # Removed since, and shown again.
        return ""
    if _lacks_a_file(fault, context.hosts.values()):
        return (
            f"Rank {rank} works in {host.folder} on {host.name}, and machines do not share files "
            f"unless told to: `%dist_share {_folder_of(fault.missing)}` keeps a folder the same on "
            "all of them, at each barrier and cell. Once only, %dist_download fetches a file from "
            "the rank that has it, and %dist_upload sends it on."
        )
    if not fault.missing:
        return ""
    if fault.name == "NameError":
        others_may_have_it = len(ranks) < len(context.hosts)
        return _remedy_for_name(fault.missing, others_may_have_it, context)
    if fault.name == "ModuleNotFoundError":
        if path := context.path_of_module(fault.missing.partition(".")[0]):
            return f"{path} lies beside the notebook, not on {host.name}: `%dist_upload {path}`."
        return f"To install a package on {host.name}: `%distributed --ranks {rank} %pip install …`."
    return ""


def _remedy_for_name(name: str, others_may_have_it: bool, context: ErrorContext) -> str:
    push, resync = f"`%dist_push {name}`", f"If another rank has {name}, `%dist_resync {name}`"
    if not context.has_variable(name):
        return f"{resync} copies it." if others_may_have_it else ""
    if others_may_have_it:
        return f"{resync} copies it; {push} sends the notebook's."
    return f"{name} exists only in the notebook: {push} sends it."


def _lacks_a_file(fault: CellFault, hosts: Iterable[Host]) -> bool:
    if fault.name == "FileNotFoundError" and fault.missing:
        return True
    apart = len({(host.name, host.address, host.folder) for host in hosts}) > 1
    return apart and bool(_NO_CHECKPOINT.search(f"{fault.name}: {fault.message}"))


def _folder_of(missing: str) -> str:
    """The one to share, where the path tells it and it can be typed bare."""
    found = re.match(r"(?:\.[/\\])?(\w[\w.-]*)[/\\]", missing)
    return found[1] if found else "FOLDER"


def _aftermath(
    execution: Execution, hosts: Mapping[int, Host], recoveries: Mapping[int, Recovery]
) -> list[str]:
    touched = {
        r: end.group.half_written for r, end in execution.ends.items() if end.group.half_written
    }
    lines = [
        f"{label(ranks)} may be half written: {'; '.join(tensors)}"
        for ranks, tensors in group_equal(touched)
    ]
    return lines + describe_recovery(recoveries, hosts)


def describe_recovery(recoveries: Mapping[int, Recovery], hosts: Mapping[int, Host]) -> list[str]:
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
            lines.append(
                f"The {what} of `{name}` now differ: {sides}. Before training on, run "
                f"`%dist_resync {name}`, and name its optimizer too."
                if name.isidentifier()
                else f"The {what} of a DDP model inside another object now differ: {sides}. "
                "Before training on, put it and its optimizer in variables on all ranks, as in "
                "`model = trainer.model`, and run `%dist_resync model optimizer`."
            )
    return lines
