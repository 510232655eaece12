"""The dashboard's HTML. Pure. Colours are inherited or translucent, so they suit any theme."""

from collections.abc import Sequence
from html import escape

from nbdist.cluster.status import RankStatus, describe_neighbours, queue_lines, stack_lines
from nbdist.wording import brief_size, format_delay

_WIDTHS = {
    "rank": "3em",
    "host": "minmax(10em,1fr)",
    "device": "minmax(9em,1fr)",
    "GPU load": "5.5em",
    "GPU memory": "10.5em",
    "memory": "5.5em",
    "link": "4.5em",
    "state": "minmax(9em,4fr)",
}
_GRID = (
    "display:grid;gap:0 .8em;align-items:center;line-height:1.4;padding:.35em .5em;"
    "overflow-wrap:anywhere"
)
_COLOURS = {"idle": "#3fa45b", "busy": "#2f8be6", "starting": "#e0a030"}
_TROUBLE = "#e5534b"
_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'


def lines(statuses: Sequence[RankStatus]) -> list[str]:
    """The heading, then each rank's row."""
    has_card = any(status.gpu_capacity for status in statuses)
    columns = [name for name in _WIDTHS if has_card or not name.startswith("GPU")]
    heading = _line({name: name for name in columns}, columns, "font-weight:bold")
    return [heading, *(_line(_cells(it), columns, "border-top:1px solid #8884") for it in statuses)]


def _cells(status: RankStatus) -> dict[str, str]:
    load, used, capacity = status.gpu_percent, status.gpu_memory, status.gpu_capacity
    card = status.device_name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    gpu_memory = f"{brief_size(used)} of {brief_size(capacity)}"
    dot = f'<span style="color:{_COLOURS.get(status.state, _TROUBLE)}">●</span>'
    cells = (
        str(status.rank),
        escape(status.host),
        escape(f"{status.device} {card}".strip()),
        "" if load is None else _meter(load / 100, f"{load}%"),
        _meter(used / capacity, gpu_memory) if capacity else "",
        brief_size(status.memory) if status.memory else "",
        "" if status.delay is None else format_delay(status.delay),
        f"{dot} {escape(status.doing or status.state)}",
    )
    return dict(zip(_WIDTHS, cells, strict=True))


def footer(statuses: Sequence[RankStatus], problem: str) -> str:
    lines = problem, *queue_lines(statuses), *stack_lines(statuses), *describe_neighbours(statuses)
    text = escape("\n".join(lines).strip())
    style = "line-height:1.4;white-space:pre-wrap"
    return f'<pre {_NO_MATHS} style="{style}">{text}</pre>' if text else ""


def _line(cells: dict[str, str], columns: Sequence[str], style: str) -> str:
    inner = "".join(f"<div>{cells[name]}</div>" for name in columns)
    widths = " ".join(_WIDTHS[name] for name in columns)
    return f'<div {_NO_MATHS} style="{_GRID};grid-template-columns:{widths};{style}">{inner}</div>'


def _meter(fraction: float, text: str) -> str:
    edge = f"{min(1, fraction):.0%}"
    fill = f"linear-gradient(to right,#2f8be666 {edge},#8882 {edge})"
    return f'<div style="background:{fill};border-radius:3px;padding:0 .4em">{text}</div>'
