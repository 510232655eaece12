"""What `%dist_bench` measured, and what that means for training."""

from collections.abc import Mapping, Sequence

from nbdist.features.bench.messages import PairSpeed, Timing
from nbdist.output.merge import Bundle
from nbdist.output.tables import table
from nbdist.pictures.plot import Axis, Box, PlotLine, draw_plot, log_axis
from nbdist.pictures.svg import Canvas, colour_of, printable
from nbdist.wording import brief_size, counted, format_duration

_MAX_PAIRS = 15
_USUAL_MODELS = (10**6, 25 * 10**6, 125 * 10**6, 10**9)


def draw_bench(
    pairs: Sequence[PairSpeed],
    timings: Sequence[Timing],
    hosts: Mapping[int, str],
    transport: str,
    parameters: int | None = None,
) -> list[Bundle]:
    return [
        _pairs_table(pairs, hosts),
        _plot(timings, f"all_reduce on {counted(len(hosts), 'rank')}, over {transport}"),
        _models_table(timings, [parameters] if parameters else _USUAL_MODELS, len(hosts)),
    ]


def all_reduce_seconds(timings: Sequence[Timing], nbytes: float) -> float:
    """Between measured sizes, on the line that joins them. Beyond the last, at its speed."""
    previous = Timing(0, timings[0].seconds)
    for timing in timings:
        if nbytes <= timing.nbytes:
            share = (nbytes - previous.nbytes) / (timing.nbytes - previous.nbytes)
            return previous.seconds + share * (timing.seconds - previous.seconds)
        previous = timing
    return previous.seconds * nbytes / previous.nbytes


def _pairs_table(pairs: Sequence[PairSpeed], hosts: Mapping[int, str]) -> Bundle:
    slowest = sorted(pairs, key=lambda pair: pair.bytes_per_second)[:_MAX_PAIRS]
    rows = [
        [
            *(f"rank {rank} ({printable(hosts[rank], 40)})" for rank in pair.ranks),
            format_duration(pair.round_trip),
            f"{_speed(pair.bytes_per_second)} ({pair.bytes_per_second * 8e-6:,.0f} Mbit/s)",
        ]
        for pair in slowest
    ]
    footer = f"The slowest {len(rows)} of {len(pairs)} pairs." if len(rows) < len(pairs) else ""
    return table(("between", "and", "round trip", "bandwidth"), rows, footer)


def _speed(bytes_per_second: float) -> str:
    return f"{brief_size(round(bytes_per_second))}/s"


def _plot(timings: Sequence[Timing], title: str) -> Bundle:
    first, last = timings[0], timings[-1]
    detail = (
        f"{brief_size(first.nbytes)} takes {format_duration(first.seconds)}; "
        f"{brief_size(last.nbytes)} takes {format_duration(last.seconds)}, "
        f"which is {_speed(last.nbytes / last.seconds)}."
    )
    canvas = Canvas(620)
    top = canvas.heading(title, detail) + 10
    sizes = [timing.nbytes for timing in timings]
    x = Axis(first.nbytes / 1.5, last.nbytes * 1.5, sizes, brief_size, logarithmic=True)
    y = log_axis([timing.seconds for timing in timings], format_duration)
    line = PlotLine(colour_of(0), [(timing.nbytes, timing.seconds) for timing in timings])
    draw_plot(canvas, Box(62, top, 600, top + 170), x, y, [line])
    rows = [
        [brief_size(it.nbytes), format_duration(it.seconds), _speed(it.nbytes / it.seconds)]
        for it in timings
    ]
    return canvas.bundle(top + 198, f"{title}\n{table(('size', 'time', 'speed'), rows).text}")


def _models_table(timings: Sequence[Timing], models: Sequence[int], ranks: int) -> Bundle:
    rows = [
        [
            f"{count:,}",
            brief_size(4 * count),
            *(format_duration(all_reduce_seconds(timings, count * size)) for size in (4, 2)),
            format_duration(all_reduce_seconds(timings, 4 * count) / (ranks - 1)),
        ]
        for count in models
    ]
    return table(
        ("parameters", "gradients", "all_reduce per step", "at half the bytes", "break-even"),
        rows,
        "Estimates for DDP in float32. If a step on one machine takes less than break-even, that "
        "machine alone is faster than DDP. Then loop over nbdist.together(loader, model, "
        "optimizer); for code that cannot change, %dist_init --compress sends a seventh of the "
        "bytes.",
    )
