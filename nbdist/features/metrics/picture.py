"""What `nbdist.log` recorded: a plot for each name, with a line for each rank."""

import math
from collections.abc import Mapping

from nbdist.features.metrics.messages import Bucket, Curve
from nbdist.output.merge import Bundle
from nbdist.pictures.plot import Box, PlotLine, draw_plot, linear_axis, log_axis
from nbdist.pictures.svg import MARGIN, Canvas, colour_of, printable
from nbdist.ranks import group_equal, name_ranks
from nbdist.wording import counted, format_number

_WIDTH, _PLOT_HEIGHT = 760, 200
_LOG_RATIO = 1000  # Values that differ this much get a logarithmic axis.
_POINTS_PER_PLOT = 1600
_MAX_BANDS = 4
_MAX_LISTED = 16


def draw_metrics(curves: Mapping[str, Mapping[int, Curve]]) -> Bundle:
    """`curves` is by name, then by rank."""
    columns = min(2, len(curves))
    canvas = Canvas(_WIDTH if columns > 1 else _WIDTH * 0.8)
    width = canvas.width / columns
    for index, (name, by_rank) in enumerate(curves.items()):
        left, top = index % columns * width, index // columns * _PLOT_HEIGHT
        _draw_one(canvas, Box(left, top, left + width, top + _PLOT_HEIGHT), name, by_rank)
    ranks = sorted({rank for by_rank in curves.values() for rank in by_rank})
    y = math.ceil(len(curves) / columns) * _PLOT_HEIGHT + 4.0
    y = canvas.legend(y, [(colour_of(rank), f"rank {rank}") for rank in ranks[:_MAX_LISTED]])
    if len(ranks) > _MAX_LISTED:
        y = canvas.paragraph(y, f"The colours repeat for {name_ranks(ranks[_MAX_LISTED:])}.")
    for name, by_rank in curves.items():
        if warning := _not_finite(by_rank):
            y = canvas.paragraph(y, f"{printable(name, 40)} {warning}.", font_weight=600)
    return canvas.bundle(y - 4, "\n".join(_as_text(*entry) for entry in curves.items()))


def _draw_one(canvas: Canvas, frame: Box, name: str, by_rank: Mapping[int, Curve]) -> None:
    banded = len(by_rank) <= _MAX_BANDS
    lines = [
        _line(rank, _coarser(curve.spans, _POINTS_PER_PLOT // len(by_rank)), banded)
        for rank, curve in sorted(by_rank.items())
    ]
    steps = [span.step for curve in by_rank.values() for span in curve.spans]
    steps += [step for curve in by_rank.values() for step in (curve.first_step, curve.last_step)]
    values = [value for line in lines for _, value in (*line.points, *line.band)]
    is_wide = bool(values) and 0 < min(values) * _LOG_RATIO < max(values)
    y = log_axis(values) if is_wide else linear_axis(values)
    x = linear_axis(steps, whole=all(it.last_step.is_integer() for it in by_rank.values()))
    box = Box(frame.left + 62, frame.top + 34, frame.right - 24, frame.bottom - 34)
    canvas.text(
        frame.left + MARGIN, frame.top + 14, printable(name, 16), font_size=14, font_weight=600
    )
    canvas.text(box.right, frame.top + 14, _latest(by_rank), font_size=11, text_anchor="end")
    draw_plot(canvas, box, x, y, lines)


def _coarser(spans: list[Bucket], limit: int) -> list[Bucket]:
    """Many ranks get fewer points each, so that the picture's size stays bounded."""
    size = max(1, math.ceil(len(spans) / max(limit, 16)))
    return [Bucket.joining(spans[start : start + size]) for start in range(0, len(spans), size)]


def _line(rank: int, spans: list[Bucket], banded: bool) -> PlotLine:
    band = []
    if banded and any(span.low < span.high for span in spans):
        band = [(it.step, it.low) for it in spans] + [(it.step, it.high) for it in spans[::-1]]
    return PlotLine(colour_of(rank), [(span.step, span.mean) for span in spans], band)


def _latest(by_rank: Mapping[int, Curve]) -> str:
    values = sorted((curve.last for curve in by_rank.values()), key=lambda it: (math.isnan(it), it))
    ends = " to ".join(dict.fromkeys(map(format_number, (values[0], values[-1]))))
    return f"at step {format_number(max(curve.last_step for curve in by_rank.values()))}: {ends}"


def _not_finite(by_rank: Mapping[int, Curve]) -> str:
    broken = {rank: it.broke_at for rank, it in by_rank.items() if it.broke_at is not None}
    if not broken:
        return ""
    step = format_number(min(broken.values()))
    return f"was NaN or infinite on {name_ranks(broken)}, first at step {step}"


def _as_text(name: str, by_rank: Mapping[int, Curve]) -> str:
    summaries = {
        rank: f"{format_number(curve.first)} -> {format_number(curve.last)} "
        f"({counted(curve.count, 'value')}, to step {format_number(curve.last_step)})"
        for rank, curve in by_rank.items()
    }
    lines = [f"{name_ranks(ranks)}: {summary}" for ranks, summary in group_equal(summaries)]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = ["…"]
    heading = f"{printable(name, 40)} {_not_finite(by_rank)}".rstrip()
    return "\n  ".join([heading, *lines])
