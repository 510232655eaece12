"""Where a cell's time went, and the remedy. It compares durations, so needs no common clock."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from nbdist.pictures.scenes import join_sides
from nbdist.pictures.svg import printable
from nbdist.protocol.reports import Timeline
from nbdist.ranks import name_ranks
from nbdist.wording import brief_size, counted, format_duration

_NOTABLE_SHARE = 0.15  # Of the cell.
_NOTABLE_SECONDS = 0.02  # Ranks never start a cell quite together.
_BLAME_SHARE = 0.7
_JITTER = 3  # A link alone scatters arrivals by up to about this many times its own cost.
_SMALL_BYTES = 64 << 10
_FEWEST_STEPS = 3


def verdict(timelines: Mapping[int, Timeline], hosts: Mapping[int, str]) -> str:
    if talking := {rank: timeline for rank, timeline in timelines.items() if timeline.count}:
        return _cause(talking, hosts) + _advice(talking)
    if waited := max((timeline.waiting for timeline in timelines.values()), default=0):
        return f"nbdist.together kept no rank waiting for over {format_duration(waited)}."
    return "No rank communicated, so all of the time was computing."


def _advice(timelines: Mapping[int, Timeline]) -> str:
    """For a cell that looks like training in lockstep, where each rank does an equal share."""
    operations = max(timelines.values(), key=lambda timeline: timeline.count).operations
    steps = sum(it.kind == "all_reduce" and it.nbytes >= _SMALL_BYTES for it in operations)
    length = max(timeline.ended - timeline.started for timeline in timelines.values())
    alone = len(timelines) * min(it.computing for it in timelines.values())
    if steps < _FEWEST_STEPS or alone > (1 - _NOTABLE_SHARE) * length:
        return ""
    return (
        f" One machine alone would be faster: about {format_duration(alone)}. To gain from the "
        "others, loop over nbdist.together(loader, model, optimizer) in place of DDP; for code "
        "that cannot change, %dist_init --compress sends a seventh of the bytes."
    )


def _cause(talking: Mapping[int, Timeline], hosts: Mapping[int, str]) -> str:
    length = max(1e-9, *(timeline.ended - timeline.started for timeline in talking.values()))
    delays = _delays(talking)
    held_up = {rank: sum(causes.values()) for rank, causes in delays.items()}
    late = max(held_up.values())
    link = fmean(it.waiting + it.transferring - held_up[rank] for rank, it in talking.items())
    notable = max(_NOTABLE_SHARE * length, _NOTABLE_SECONDS)
    if max(late, link) < notable:
        blocked = format_duration(max(it.waiting + it.transferring for it in talking.values()))
        return f"Nothing holds the ranks up: none spent over {blocked} waiting and transferring."
    culprits = _culprits(delays)
    if len(culprits) > len(talking) / 2:
        if late < _JITTER * link:
            return f"{_blame_link(talking, link + fmean(held_up.values()), length)}."
        return (
            f"The ranks take turns being late, which cost up to {format_duration(late)} "
            f"({late / length:.0%} of the cell): their work is uneven from step to step."
        )
    lost = max(sum(causes.get(rank, 0) for rank in culprits) for causes in delays.values())
    names = printable(", ".join(dict.fromkeys(hosts[rank] for rank in sorted(culprits))), 60)
    who = f"{name_ranks(culprits)} ({names})"
    if link > late:
        also = f"; others also waited up to {format_duration(lost)} for {who}"
        return f"{_blame_link(talking, link, length)}{also if lost >= notable else ''}."
    role, pronoun = ("is the straggler", "it") if len(culprits) == 1 else ("are stragglers", "them")
    return (
        f"{who[0].upper()}{who[1:]} {role}: others waited up to "
        f"{format_duration(lost)} for {pronoun}, {lost / length:.0%} of the cell."
    )


def _delays(timelines: Mapping[int, Timeline]) -> dict[int, dict[int, float]]:
    """For each rank, the seconds for which each other rank's lateness blocked it."""
    delays: dict[int, dict[int, float]] = {rank: defaultdict(float) for rank in timelines}
    # An async call may be pending for long and block nobody, so only real waits count.
    waits: dict[int, dict[float, float]] = {rank: defaultdict(float) for rank in timelines}
    for rank, timeline in timelines.items():
        for since, matched, _ in timeline.blocked:
            waits[rank][matched] += matched - since
    listed = {rank: sum(ending.values()) for rank, ending in waits.items()}
    for sides in join_sides(timelines):
        pending = {rank: operation.matched - operation.called for rank, operation in sides.items()}
        last = min(pending, key=pending.__getitem__)
        for rank, operation in sides.items():
            # Even the last to arrive waits for the link's delay, which is nobody's fault.
            lost = min(waits[rank].pop(operation.matched, 0), pending[rank] - pending[last])
            if lost > 0:  # The waits that the timeline had no room for are taken to be alike.
                delays[rank][last] += lost * timelines[rank].waiting / listed[rank]
    # A rank holds the others up only while it computes. Any further lateness is the link's jitter.
    busy = {rank: it.computing for rank, it in timelines.items()}
    for rank, causes in delays.items():
        possible, lost = max(0, sum(busy.values()) - busy[rank]), sum(causes.values())
        if lost > possible:
            delays[rank] = {cause: it * possible / lost for cause, it in causes.items()}
    return delays


def _culprits(delays: Mapping[int, Mapping[int, float]]) -> list[int]:
    """The fewest ranks that caused most of the waiting."""
    caused: dict[int, float] = defaultdict(float)
    for causes in delays.values():
        for rank, seconds in causes.items():
            caused[rank] += seconds
    culprits: list[int] = []
    for rank in sorted(caused, key=caused.__getitem__, reverse=True):
        culprits.append(rank)
        if sum(caused[each] for each in culprits) >= _BLAME_SHARE * sum(caused.values()):
            break
    return culprits


def _blame_link(timelines: Mapping[int, Timeline], seconds: float, length: float) -> str:
    busiest = max(timelines.values(), key=lambda timeline: timeline.count)
    typical = fmean([operation.nbytes for operation in busiest.operations] or [0])
    remedy = "make fewer, larger calls" if typical < _SMALL_BYTES else "send less, or less often"
    return (
        f"The link is the limit: {seconds / length:.0%} of the cell went to "
        f"{counted(busiest.count, 'operation')} of about {brief_size(round(typical))}, "
        f"so {remedy}"
    )
