"""The dashboard's HTML. Pure. Colours are inherited or translucent, so they suit any theme."""

from collections.abc import Sequence
from html import escape

from nbdist.cluster.status import RankStatus
from nbdist.output.merge import group_equal, labelled
from nbdist.output.tables import format_bytes, format_seconds

_HEADINGS = ("rank", "host", "device", "GPU load", "GPU memory", "memory", "link", "state")
_GRID = (
    "display:grid;grid-template-columns:2.5em 1fr 1fr 5em 9em 4.5em 4em 2.5fr;gap:0 .8em;"
    "align-items:center;line-height:1.4;padding:.35em 0;overflow-wrap:anywhere"
)
_COLOURS = {"idle": "#3fa45b", "busy": "#2f8be6", "starting": "#e0a030"}
_TROUBLE = "#e5534b"
_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'


def heading() -> str:
    return _line(_HEADINGS, "font-weight:bold;border-bottom:1px solid #8886")


def row(status: RankStatus) -> str:
    load, used, capacity = status.gpu_percent, status.gpu_memory, status.gpu_capacity
    gpu_memory = f"{format_bytes(used)} of {format_bytes(capacity)}"
    dot = f'<span style="color:{_COLOURS.get(status.state, _TROUBLE)}">●</span>'
    cells = (
        str(status.rank),
        escape(status.host),
        escape(f"{status.device} {status.device_name}".strip()),
        "" if load is None else _meter(load / 100, f"{load}%"),
        _meter(used / capacity, gpu_memory) if capacity else "",
        format_bytes(status.memory) if status.memory else "",
        "" if status.delay is None else format_seconds(status.delay),
        f"{dot} {escape(status.doing or status.state)}",
    )
    return _line(cells)


def footer(statuses: Sequence[RankStatus], problem: str) -> str:
    stacks = {status.rank: status.stack for status in statuses if status.stack}
    lines = [line for ranks, stack in group_equal(stacks) for line in labelled(ranks, stack)]
    text = escape("\n".join([problem, *lines]).strip())
    style = "line-height:1.4;white-space:pre-wrap"
    return f'<pre {_NO_MATHS} style="{style}">{text}</pre>' if text else ""


def _line(cells: Sequence[str], style: str = "") -> str:
    inner = "".join(f"<div>{cell}</div>" for cell in cells)
    return f'<div {_NO_MATHS} style="{_GRID};{style}">{inner}</div>'


def _meter(fraction: float, text: str) -> str:
    edge = f"{min(1, fraction):.0%}"
    fill = f"linear-gradient(to right,#2f8be666 {edge},#8882 {edge})"
    return f'<div style="background:{fill};border-radius:3px;padding:0 .4em">{text}</div>'
