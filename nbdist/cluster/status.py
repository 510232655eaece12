"""What each rank is, and what it is doing."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.diagnosis import describe_wait
from nbdist.cluster.membership import Membership
from nbdist.cluster.queueing import describe_queue
from nbdist.cluster.runs import Run
from nbdist.machine.gloo_rule import system_name
from nbdist.output.merge import Bundle, labelled
from nbdist.output.tables import table
from nbdist.protocol.frames import PROTOCOL
from nbdist.protocol.messages import GetLoad, GetStack, Load, StopErrand
from nbdist.protocol.reports import Cell
from nbdist.protocol.supervision import AgentState
from nbdist.ranks import group_equal, name_ranks, name_with_hosts
from nbdist.wording import brief_size, counted, format_delay, notebook_title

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
    card_shared: bool = False  # With another notebook's ranks.
    abandoned: tuple[AgentState, ...] = ()  # What notebooks that are gone have left on its machine.
    queued: tuple[Cell, ...] = ()  # The background cells that wait their turn on it.


def collect(host: ClusterHost, stacks: bool = False) -> list[RankStatus]:
    host.check_open()
    membership, messenger = host.membership, host.messenger
    present = {member.id: member for member in membership.machines if member.present}
    asked = _in_time({it: messenger.call_agent(present[it], GetLoad()) for it in present})
    loads = {
        rank: load
        for rank, seat in enumerate(membership.seats)
        if (load := asked.get(seat.member or b"", {}).get(seat.slot))
    }
    found = {}
    if stacks:
        busy = {*membership.ranks_in("busy"), *(rank for rank in loads if loads[rank].errand)}
        found = dict.fromkeys(busy, "no answer: it is in a native call that holds the GIL")
        found |= _in_time(messenger.call(busy, GetStack()))
    statuses, membership = [], host.membership
    queue = [run.execution for run in host.runs.queue() if not run.execution.trouble]
    for rank in range(membership.size):
        member, load = membership.member_of(rank), loads.get(rank, Load())
        facts = host.facts.get(rank)
        statuses.append(
            RankStatus(
                rank,
                member.host.name,
                system_name(member.host.system),
                *((facts.torch, facts.device, facts.device_name) if facts else ("", "", "")),
                *_activity(rank, membership, host.run_on(rank), load),
                load.memory,
                load.gpu_percent,
                load.gpu_memory,
                load.gpu_capacity,
                host.delay(member),
                found.get(rank, ""),
                load.card_shared and bool(facts and facts.device.startswith("cuda")),
                load.abandoned,
                tuple(it.cell for it in queue if rank in it.waiting),
            )
        )
    return statuses


def stop_errands(host: ClusterHost) -> list[str]:
    """Stop what the ranks run outside cells. Returns a line for each kind that was running."""
    asked = host.messenger.call(host.membership.ranks_in("idle", "busy"), StopErrand())
    stopped = group_equal(_in_time(asked))
    return [f"Interrupted {errand} on {name_ranks(ranks)}." for ranks, errand in stopped if errand]


def _in_time(answers: dict[K, Future[Any]]) -> dict[K, Any]:
    wait(answers.values(), _ANSWER_SECONDS)
    return {
        key: it.result() for key, it in answers.items() if not it.cancel() and not it.exception()
    }


def _activity(rank: int, membership: Membership, run: Run | None, load: Load) -> tuple[str, str]:
    """The roster's state, with what only the rank's agent knows."""
    state = membership.state(rank)
    if state == "gone":
        return state, "its worker ended" if membership.member_of(rank).left else "out of reach"
    if load.errand:
        return "busy", f"running {load.errand}"
    if state == "busy" and run:
        blocked = run.execution.waits.get(rank)
        return state, describe_wait(blocked) if blocked else f"running cell {run.cell.number}"
    if cell := membership.seats[rank].cell:
        return state, f"waiting to begin cell {cell.number}"
    if load.broken_cuda:
        return "broken", f"its CUDA context is lost; `%dist_restart --ranks {rank}` mends it"
    if state == "dead" and membership.seats[rank].outdated:
        return "starting", "it keeps its variables, and the next cell tries to join it again"
    return state, "%dist_restart tries again" if state == "dead" else ""


def stack_lines(statuses: Sequence[RankStatus]) -> list[str]:
    stacks = {status.rank: status.stack for status in statuses if status.stack}
    return [line for ranks, stack in group_equal(stacks) for line in labelled(ranks, stack)]


def queue_lines(statuses: Sequence[RankStatus]) -> list[str]:
    return describe_queue(cell for status in statuses for cell in status.queued)


def render(statuses: Sequence[RankStatus], footer: str = "") -> Bundle:
    lines = footer, *queue_lines(statuses), *stack_lines(statuses), *describe_neighbours(statuses)
    below = "\n".join(filter(None, lines))
    return table(_HEADINGS, list(map(_row, statuses)), below)


def describe_neighbours(statuses: Sequence[RankStatus]) -> list[str]:
    """What other notebooks have on these ranks' machines."""
    lines = []
    if shared := [status.rank for status in statuses if status.card_shared]:
        who = name_with_hosts(shared, {status.rank: status.host for status in statuses})
        lines.append(f"The card of {who} is shared with another notebook's ranks.")
    for host, left in dict.fromkeys((it.host, left) for it in statuses for left in it.abandoned):
        way_back = "" if left.protocol == PROTOCOL.decode() else ", under the nbdist that it had"
        lines.append(
            f"{host} keeps {counted(left.ranks, 'rank')} of a notebook that is gone "
            f"({notebook_title(left.notebook, left.port)})"
            f"{', still running a cell' if left.running else ''}. "
            f"Its %dist_init re-attaches{way_back}; "
            f"`%dist_shutdown --abandoned {left.port}` here discards them."
        )
    return lines


def _row(status: RankStatus) -> list[str]:
    memory = brief_size(status.memory) if status.memory else ""
    if status.gpu_capacity:
        memory += f", GPU {brief_size(status.gpu_memory)} of {brief_size(status.gpu_capacity)}"
    return [
        str(status.rank),
        status.host,
        status.system,
        status.torch,
        f"{status.device} {status.device_name}".strip(),
        memory,
        "" if status.delay is None else format_delay(status.delay),
        f"{status.state}: {status.doing}" if status.doing else status.state,
    ]
