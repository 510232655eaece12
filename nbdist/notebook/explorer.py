"""`%dist_explore`: choose a collective and its values, and see it run on the real ranks."""

import math

import ipywidgets as widgets

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import NbdistError
from nbdist.features.timeline.on_cluster import draw_apart
from nbdist.frontend.widget_fallback import fallback_for
from nbdist.output.merge import Bundle

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX")
_EMPTIES = "[torch.empty_like(x) for _ in range(world_size)]"
_ONE_PART = "torch.empty_like(parts[0])"
_CUT = "parts = list(x.chunk(world_size))\n"
OPERATIONS = {
    "all_reduce": "dist.all_reduce(x, op=dist.ReduceOp.{reduction})",
    "reduce": "dist.reduce(x, dst={root}, op=dist.ReduceOp.{reduction})",
    "broadcast": "dist.broadcast(x, src={root})",
    "all_gather": f"out = {_EMPTIES}\ndist.all_gather(out, x)",
    "gather": f"out = {_EMPTIES}\ndist.gather(x, out if rank == {{root}} else None, dst={{root}})",
    "scatter": f"{_CUT}out = {_ONE_PART}\n"
    "dist.scatter(out, parts if rank == {root} else None, src={root})",
    "reduce_scatter": f"{_CUT}out = {_ONE_PART}\n"
    "dist.reduce_scatter(out, parts, op=dist.ReduceOp.{reduction})",
    "all_to_all": "out = torch.empty_like(x)\ndist.all_to_all_single(out, x)",
}
_SPLITTING = ("scatter", "reduce_scatter", "all_to_all")
_WATCH_SECONDS = 0.5
_WRAP = "<style>.nbdist-wraps{white-space:normal!important;line-height:1.4!important}</style>"


def parse_values(text: str, size: int, operation: str) -> list[list[float]]:
    """A line of numbers for each rank."""
    rows = [line.replace(",", " ").split() for line in text.splitlines() if line.strip()]
    if len(rows) != size:
        raise NbdistError(
            f"Give one line of numbers for each of the {size} ranks, not {len(rows)}."
        )
    values = [[_parse_number(word, rank) for word in row] for rank, row in enumerate(rows)]
    if len(lengths := {len(row) for row in values}) > 1 or 0 in lengths:
        raise NbdistError("Give every rank the same count of numbers, and at least one.")
    if operation in _SPLITTING and len(values[0]) % size:
        raise NbdistError(f"{operation} cuts a line into {size} parts: give a multiple of {size}.")
    return values


def _parse_number(word: str, rank: int) -> float:
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise NbdistError(f"{word!r}, on rank {rank}'s line, is not a finite number.")
    return number


class Explorer:
    def __init__(self, host: ClusterHost) -> None:
        self._host = host
        self._copy = host.screen.panel()
        size = host.membership.size
        narrow = {"layout": {"width": "220px"}}
        self._operation = widgets.Dropdown(description="operation", options=[*OPERATIONS], **narrow)
        self._reduction = widgets.Dropdown(description="reduction", options=_REDUCTIONS, **narrow)
        self._root = widgets.Dropdown(description="root", options=range(size), **narrow)
        lines = (" ".join(str(10 * rank + at + 1) for at in range(size)) for rank in range(size))
        self._values = widgets.Textarea(
            "\n".join(lines), description="values", rows=min(size, 8), continuous_update=False
        )
        self._problem = widgets.Label(layout={"height": "auto"})
        self._problem.add_class("nbdist-wraps")
        self._code = widgets.HTML()
        self._picture = widgets.Image(format="svg+xml", layout={"align_self": "flex-start"})
        # The values are taken when their box loses the focus, which this also brings about.
        again = widgets.Button(description="Run")
        again.on_click(self._on_change)
        controls = self._operation, self._reduction, self._root
        for control in (*controls, self._values):
            control.observe(self._on_change, "value")
        top = widgets.HBox(controls, layout={"flex_flow": "row wrap"})
        below = widgets.HBox([self._values, again])
        self._box = widgets.VBox([top, below, self._problem, self._code, self._picture])

    def show(self) -> None:
        """The widget, with its first picture for wherever widgets cannot show."""
        picture = self._run()
        self._host.screen.panel().show(Bundle(self._box._repr_mimebundle_() | picture.data, {}))
        self._copy.show(fallback_for(picture, "%dist_explore"))

    def _on_change(self, _: object) -> None:
        try:
            self._copy.show(fallback_for(self._run(), "%dist_explore"))
        except NbdistError as error:
            self._problem.value = str(error)
            if self._ranks_are_busy():
                self._withdraw_when_free(self._problem.value)

    def _ranks_are_busy(self) -> bool:
        return not self._host.closed and bool(self._host.membership.ranks_in("busy"))

    def _withdraw_when_free(self, problem: str) -> None:
        if self._problem.value != problem:
            return
        if self._ranks_are_busy():
            self._host.later(_WATCH_SECONDS, lambda: self._withdraw_when_free(problem))
        else:
            self._problem.value = "The ranks are free again. Press Run to draw these choices."

    def _run(self) -> Bundle:
        template = OPERATIONS[self._operation.value]
        self._reduction.disabled = "{reduction}" not in template
        self._root.disabled = "{root}" not in template
        code = template.format(reduction=self._reduction.value, root=self._root.value)
        values = parse_values(self._values.value, self._host.membership.size, self._operation.value)
        source = f"x = torch.tensor({values!r}[rank], device=device)\n{code}"
        picture = draw_apart(self._host, source)
        self._picture.value = picture.data["image/svg+xml"].encode()
        self._code.value = f'{_WRAP}<pre style="line-height:1.4;margin:0 8px">{code}</pre>'
        self._problem.value = ""
        return picture
