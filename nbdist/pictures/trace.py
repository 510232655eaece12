"""A cell's timeline in Chrome's trace event format, which Perfetto opens."""

from collections.abc import Iterator, Mapping
from typing import Any

from nbdist.pictures.timeline import stretches, totals
from nbdist.protocol.reports import Timeline

FORMAT_VERSION = 1  # Raise it when an existing field changes its meaning or goes.


def chrome_trace(
    timelines: Mapping[int, Timeline], hosts: Mapping[int, str], cell: int
) -> dict[str, Any]:
    """A process for each rank. The timelines must be on one clock."""
    origin = min(timeline.started for timeline in timelines.values())
    events = [
        {"pid": rank, **event}
        for rank, timeline in sorted(timelines.items())
        for event in _events(f"rank {rank} ({hosts[rank]})", timeline, origin)
    ]
    summaries = {
        str(rank): {"operations": it.count, "listed": len(it.operations), "seconds": totals(it)}
        for rank, it in sorted(timelines.items())
    }
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {
            "format": "nbdist-timeline",
            "version": FORMAT_VERSION,
            "cell": cell,
            "ranks": summaries,
        },
    }


def _events(name: str, timeline: Timeline, origin: float) -> Iterator[dict[str, Any]]:
    def timed(title: str, track: int, start: float, end: float) -> dict[str, Any]:
        first, last = (round((time - origin) * 1e6) for time in (start, end))
        return {"ph": "X", "name": title, "tid": track, "ts": first, "dur": max(0, last - first)}

    def named(what: str, track: int, title: str) -> dict[str, Any]:
        return {"ph": "M", "name": f"{what}_name", "tid": track, "args": {"name": title}}

    yield named("process", 0, name)
    yield named("thread", 1, "cell")
    for stretch in stretches(timeline):
        if stretch.share == 1:
            yield timed(stretch.state, 1, stretch.start, stretch.end) | {"cat": "state"}
    # Slices on one track may not overlap, so async operations spread over several.
    free_from: list[float] = []
    for operation in timeline.operations:
        index = next((i for i, at in enumerate(free_from) if at <= operation.called), None)
        if index is None:
            index = len(free_from)
            free_from.append(0)
            yield named("thread", index + 2, "operations")
        free_from[index] = operation.done
        details = {
            "key": operation.key,
            "where": operation.where,
            "ranks": list(operation.ranks),
            "bytes": operation.nbytes,
            "root": operation.root,
            "reduction": operation.reduction,
            "failed": operation.failed,
        }
        event = timed(operation.kind, index + 2, operation.called, operation.done)
        yield event | {"cat": "operation", "args": details}
