"""A cell's time as a lane for each rank: computing, waiting for others, and transferring."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nbdist.output.merge import Bundle
from nbdist.output.tables import table
from nbdist.pictures.plot import Axis, Box, draw_x_axis, linear_axis
from nbdist.pictures.svg import MARGIN, Canvas, path_through, printable, text_width
from nbdist.protocol.reports import Timeline
from nbdist.wording import counted, format_duration

COMPUTING, WAITING, TRANSFERRING = "computing", "waiting", "transferring"
_COLOURS = {COMPUTING: "#3f9d76", WAITING: "#e0912f", TRANSFERRING: "#3667d6"}
_ASYNC_COLOUR = "#a56be0"
_WIDTH, _SHARES_WIDTH = 800, 150
_MAX_STRETCHES = 240  # More than this in a lane are drawn as shares of `_SLICES` equal slices.
_SLICES = 120


class Stretch(NamedTuple):
    state: str
    start: float
    end: float
    share: float = 1  # Of that time. Less where only totals are known.


def on_notebook_clock(timeline: Timeline, offset: float) -> Timeline:
    """`offset` is that machine's clock minus the notebook's."""
    operations = tuple(
        replace(it, called=it.called - offset, matched=it.matched - offset, done=it.done - offset)
        for it in timeline.operations
    )
    return replace(
        timeline,
        started=timeline.started - offset,
        ended=timeline.ended - offset,
        operations=operations,
        blocked=tuple((a - offset, b - offset, c - offset) for a, b, c in timeline.blocked),
    )


def totals(timeline: Timeline) -> dict[str, float]:
    return {
        COMPUTING: max(0, timeline.computing),
        WAITING: timeline.waiting,
        TRANSFERRING: timeline.transferring,
    }


def stretches(timeline: Timeline) -> list[Stretch]:
    """The whole cell, in order. What the timeline could not list is spread evenly at the end."""
    found, now = [], timeline.started
    for blocked in sorted(timeline.blocked):
        for state, end in zip((COMPUTING, WAITING, TRANSFERRING), blocked, strict=True):
            if end > now:
                found.append(Stretch(state, now, end))
                now = end
    if timeline.ended <= now:
        return found
    if timeline.count <= len(timeline.operations):
        return [*found, Stretch(COMPUTING, now, timeline.ended)]
    for state, total in totals(timeline).items():
        left = total - sum(it.end - it.start for it in found if it.state == state)
        share = min(max(left / (timeline.ended - now), 0), 1)
        found.append(Stretch(state, now, timeline.ended, share))
    return found


def draw_timeline(
    timelines: Mapping[int, Timeline],
    hosts: Mapping[int, str],
    title: str,
    sentence: str,
    note: str = "",
) -> Bundle:
    """The timelines must be on one clock."""
    origin = min(timeline.started for timeline in timelines.values())
    length = max(1e-6, max(timeline.ended for timeline in timelines.values()) - origin)
    busiest = max(timelines.values(), key=lambda timeline: timeline.count)
    title = f"{title}: {format_duration(length)}, {counted(busiest.count, 'operation')}"
    if busiest.count > len(busiest.operations):
        note += f" After the first {len(busiest.operations):,} operations, lanes show averages."
    several = len({hosts[rank] for rank in timelines}) > 1
    labels = {
        rank: f"rank {rank} · {printable(hosts[rank], 16)}" if several else f"rank {rank}"
        for rank in sorted(timelines)
    }

    canvas = Canvas(_WIDTH)
    canvas.text(MARGIN, 16, title, font_size=15, font_weight=600)
    y = canvas.paragraph(38, sentence, size=13) + 8
    left = MARGIN + max(map(text_width, labels.values())) + 8
    right = _WIDTH - _SHARES_WIDTH - MARGIN
    height = 24 if len(timelines) <= 6 else 14
    for column, state in enumerate(_COLOURS):
        canvas.rect(right + 50 * column + 26, y - 8, 24, 4, rx=2, fill=_COLOURS[state])
    ticks = linear_axis([0, length], ticks=6).ticks
    axis = Axis(0, length, ticks, lambda tick: format_duration(tick) if tick else "0")
    for rank, label in labels.items():
        lane = _Lane(canvas, Box(left, y, right, y + height), origin, length)
        lane.draw(timelines[rank])
        canvas.text(MARGIN, y + height / 2, label)
        spent = totals(timelines[rank])
        for column, seconds in enumerate(spent.values(), 1):
            share = f"{seconds / (sum(spent.values()) or 1):.0%}"
            canvas.text(right + 50 * column, y + height / 2, share, text_anchor="end")
        y += height + 8
    draw_x_axis(canvas, Box(left, y, right, y), axis)
    names = COMPUTING, "waiting for others", TRANSFERRING
    legend = list(zip(_COLOURS.values(), names, strict=True))
    if any(_in_background(timeline) for timeline in timelines.values()):
        legend.append((_ASYNC_COLOUR, "async transfer"))
    y = canvas.paragraph(canvas.legend(y + 38, legend, left), note.strip())

    rows = [
        [str(rank), printable(hosts[rank]), *map(format_duration, totals(timelines[rank]).values())]
        for rank in labels
    ]
    lines = [title, table(("rank", "host", *_COLOURS), rows).text, sentence, note.strip()]
    return canvas.bundle(y - 4, "\n".join(filter(None, lines)))


def _in_background(timeline: Timeline) -> list[tuple[float, float]]:
    operations = (it for it in timeline.operations if it.asynchronous)
    return sorted((operation.matched, operation.done) for operation in operations)


class _Lane:
    def __init__(self, canvas: Canvas, box: Box, origin: float, length: float) -> None:
        self._canvas, self._box, self._origin = canvas, box, origin
        self._scale = (box.right - box.left) / length

    def draw(self, timeline: Timeline) -> None:
        box, parts = self._box, stretches(timeline)
        whole = [(timeline.started, timeline.ended)]
        self._draw_bars(whole, box.top, box.bottom, _COLOURS[COMPUTING])
        if len(parts) > _MAX_STRETCHES or any(part.share < 1 for part in parts):
            self._draw_shares(timeline, parts)
        else:
            for state in (WAITING, TRANSFERRING):
                times = [(part.start, part.end) for part in parts if part.state == state]
                self._draw_bars(times, box.top, box.bottom, _COLOURS[state])
        self._draw_bars(_in_background(timeline), box.bottom + 1, box.bottom + 4, _ASYNC_COLOUR, 1)

    def _x(self, time: float) -> float:
        return self._box.left + (time - self._origin) * self._scale

    def _draw_bars(
        self,
        times: Iterable[tuple[float, float]],
        top: float,
        bottom: float,
        colour: str,
        least: float = 0.1,
    ) -> None:
        bars: list[list[float]] = []
        for start, end in times:
            left, right = self._x(start), max(self._x(end), self._x(start) + least)
            if bars and left <= bars[-1][1]:
                bars[-1][1] = max(right, bars[-1][1])
            else:
                bars.append([left, right])
        if bars:
            path = "".join(f"M{a:.1f},{top:g}H{b:.1f}V{bottom:g}H{a:.1f}z" for a, b in bars)
            self._canvas.add("path", d=path, fill=colour)

    def _draw_shares(self, timeline: Timeline, parts: Sequence[Stretch]) -> None:
        box, step = self._box, (timeline.ended - timeline.started) / _SLICES
        edges = [self._x(timeline.started + index * step) for index in range(_SLICES + 1)]
        # Transfers are painted over the waits, so the first layer is as high as both.
        for states in ((WAITING, TRANSFERRING), (TRANSFERRING,)):
            shares = [0.0] * _SLICES
            for part in (part for part in parts if part.state in states):
                start, end = ((time - timeline.started) / step for time in (part.start, part.end))
                for index in range(int(start), min(int(end) + 1, _SLICES)):
                    shares[index] += (min(end, index + 1) - max(start, index)) * part.share
            levels = (box.bottom - min(share, 1) * (box.bottom - box.top) for share in shares)
            steps = "".join(f"V{y:.1f}H{x:.1f}" for y, x in zip(levels, edges[1:], strict=True))
            outline = f"{path_through([(edges[0], box.bottom)])}{steps}V{box.bottom:g}z"
            self._canvas.add("path", d=outline, fill=_COLOURS[states[0]])
