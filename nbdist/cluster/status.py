"""What each rank is, and what it is doing."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from nbdist.cluster.diagnosis import describe_wait
from nbdist.cluster.formation import Formation
from nbdist.cluster.planning import system_name
from nbdist.cluster.runs import Runs
from nbdist.cluster.server import Hub
from nbdist.output.merge import Bundle, group_equal, labelled
from nbdist.output.tables import format_bytes, format_seconds, table
from nbdist.protocol.messages import GetLoad, GetStack, Load, StopErrand
from nbdist.ranks import name_ranks

K = TypeVar("K")

_ANSWER_SECONDS = 1.5
_HEADINGS = ("rank", "host", "system", "torch", "device", "memory", "link", "state")


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    system: str
    torch: str
    device: str
    device_name: str
    state: str  # "idle", "busy", "broken", "starting", "dead" or "gone".
    doing: str
    memory: int  # Bytes that its process holds.
    gpu_percent: int | None
    gpu_memory: int  # Bytes in use on its card, by all programs.
    gpu_capacity: int
    delay: float | None  # Seconds from the notebook to its machine and back.
    stack: str = ""


def collect(hub: Hub, formation: Formation, runs: Runs, stacks: bool) -> list[RankStatus]:
    present = [member for member in hub.members if member.reachable]
    loads = _in_time({member: hub.call_agent(member, GetLoad(), list[Load]) for member in present})
    by_rank = {
        rank: it for m, each in loads.items() for rank, it in zip(m.ranks, each, strict=True)
    }
    occupied = {*runs.busy, *(rank for rank, load in by_rank.items() if load.errand)}
    busy = [rank for rank in occupied if stacks and hub.is_reachable(rank)]
    found = dict.fromkeys(busy, "no answer: it is in a native call that holds the GIL")
    found |= _in_time(hub.call(busy, GetStack(), str))
    statuses = []
    for rank, member in sorted(hub.seats.items()):
        load = by_rank.get(rank, Load())
        facts = formation.seated.get(rank)
        statuses.append(
            RankStatus(
                rank,
                member.host.name,
                system_name(member.host),
                *((facts.torch, facts.device, facts.device_name) if facts else ("", "", "")),
                *_activity(rank, load, hub, formation, runs),
                load.memory,
                load.gpu_percent,
                load.gpu_memory,
                load.gpu_capacity,
                member.delay if member.reachable else None,
                found.get(rank, ""),
            )
        )
    return statuses


def stop_errands(hub: Hub) -> list[str]:
    """Stop what the ranks run outside cells. Returns a line for each kind that was running."""
    asked = hub.call(filter(hub.is_reachable, hub.seats), StopErrand(), str)
    stopped = group_equal(_in_time(asked))
    return [f"Interrupted {errand} on {name_ranks(ranks)}." for ranks, errand in stopped if errand]


def _in_time(answers: dict[K, Future[Any]]) -> dict[K, Any]:
    wait(answers.values(), _ANSWER_SECONDS)
    return {
        key: it.result() for key, it in answers.items() if not it.cancel() and not it.exception()
    }


def _activity(rank: int, load: Load, hub: Hub, formation: Formation, runs: Runs) -> tuple[str, str]:
    if not hub.is_reachable(rank):
        return "gone", "its worker ended" if hub.seats[rank].left else "out of reach"
    if load.errand:
        return "busy", f"running {load.errand}"
    if run := runs.busy.get(rank):
        blocked = run.execution.waits.get(rank)
        return "busy", describe_wait(blocked) if blocked else f"running cell {run.cell.number}"
    if load.broken_cuda:
        return "broken", f"its CUDA context is lost; `%dist_restart --ranks {rank}` mends it"
    if rank in formation.ready:
        return "idle", ""
    return ("dead", "%dist_restart tries again") if formation.latest.done() else ("starting", "")


def render(statuses: Sequence[RankStatus], footer: str = "") -> Bundle:
    stacks = {status.rank: status.stack for status in statuses if status.stack}
    lines = [line for ranks, stack in group_equal(stacks) for line in labelled(ranks, stack)]
    return table(_HEADINGS, list(map(_row, statuses)), "\n".join(filter(None, [footer, *lines])))


def _row(status: RankStatus) -> list[str]:
    memory = format_bytes(status.memory) if status.memory else ""
    if status.gpu_capacity:
        memory += f", GPU {format_bytes(status.gpu_memory)} of {format_bytes(status.gpu_capacity)}"
    return [
        str(status.rank),
        status.host,
        status.system,
        status.torch,
        f"{status.device} {status.device_name}".strip(),
        memory,
        "" if status.delay is None else format_seconds(status.delay),
        f"{status.state}: {status.doing}" if status.doing else status.state,
    ]
