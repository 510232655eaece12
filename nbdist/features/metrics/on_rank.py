"""`nbdist.log`: numbers from a running cell, for a live plot in the notebook.

A rank keeps each curve whole, in a bounded number of spans, and sends it whole. So a lost update
costs nothing, and a restarted notebook gets the curve from its start.
"""

import math
import numbers
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from nbdist.errors import NbdistError
from nbdist.features.metrics.messages import Bucket, Curve, GetCurves, Logged

if TYPE_CHECKING:  # `log` also works outside a rank, where its kernel would be slow to import.
    from nbdist.rank.rank_host import RankHost

MAX_SPANS = 200
MAX_NAMES = 12
_MAX_NAME_CHARS = 80
_CELLS_KEPT = 4  # A thread may go on logging for an earlier cell.
_SEND_SECONDS = 0.25

_metrics_log: "MetricsLog | None" = None


def install(host: "RankHost") -> None:
    global _metrics_log
    _metrics_log = MetricsLog(host, host.origin)
    host.every(_SEND_SECONDS, _metrics_log.offer)
    host.serve(GetCurves, _metrics_log.curves)
    # This comes before the cell's end is reported, so the saved picture is complete.
    host.shell.events.register("post_execute", _metrics_log.flush)


def log(*, step: Any = None, **values: Any) -> None:
    """Add a point to each named curve, in the plot in the running cell's output.

    Values are numbers or one-element tensors. `step` is the horizontal position; without it,
    each name counts its own values. Outside a rank this does nothing.

        nbdist.log(loss=loss, accuracy=correct / total, step=epoch)
    """
    if _metrics_log is not None and _metrics_log.pid == os.getpid():
        position = None if step is None else _number("step", step)
        if position is not None and not math.isfinite(position):
            raise NbdistError(f"nbdist.log: step is {position}, but must be a finite number.")
        _metrics_log.add({name: _number(name, value) for name, value in values.items()}, position)


def _number(name: str, value: Any) -> float:
    shape = getattr(value, "shape", None)
    if shape is not None and math.prod(shape) != 1:
        raise NbdistError(
            f"nbdist.log: {name} has shape {list(shape)}, but must be one number: "
            "log its .mean(), or each element under its own name."
        )
    number = value if shape is None else value.item()
    if not isinstance(number, numbers.Real):
        raise NbdistError(
            f"nbdist.log: {name} is a {type(number).__name__}: "
            "pass a real number or a one-element tensor."
        )
    return float(number)


class Series:
    """A curve as it grows. When it is full, neighbouring spans are joined in pairs."""

    def __init__(self) -> None:
        self.curve = Curve([], 0, 0.0, 0.0, 0.0, 0.0)
        self._per_span = 1

    def add(self, value: float, step: float | None) -> None:
        curve = self.curve
        step = float(curve.count) if step is None else step
        if not curve.count:
            curve.first, curve.first_step = value, step
        curve.last, curve.last_step, curve.count = value, step, curve.count + 1
        if not math.isfinite(value):
            curve.broke_at = step if curve.broke_at is None else curve.broke_at
            return
        spans, span = curve.spans, Bucket(step, value, value, value, 1)
        if spans and spans[-1].count < self._per_span:
            spans[-1] = Bucket.joining((spans[-1], span))
        elif len(spans) < MAX_SPANS:
            spans.append(span)
        else:
            pairs = zip(spans[::2], spans[1::2], strict=True)
            curve.spans = [*map(Bucket.joining, pairs), span]
            self._per_span *= 2


class MetricsLog:
    def __init__(self, host: "RankHost", current_cell: Callable[[], int]) -> None:
        self.pid = os.getpid()  # A forked loader's worker may not touch its parent's link.
        self._host, self._current_cell = host, current_cell
        self._lock = threading.RLock()
        self._cells: dict[int, dict[str, Series]] = {}
        self._changed: set[int] = set()
        self._warned_in = 0
        self._answer: Future[None] | None = None

    def add(self, values: dict[str, float], step: float | None) -> None:
        cell, refused = self._current_cell(), ""
        with self._lock:
            by_name = self._cells[cell] = self._cells.pop(cell, {})  # Now the last to be dropped.
            if len(self._cells) > _CELLS_KEPT:
                del self._cells[next(iter(self._cells))]
            self._changed.add(cell)
            for name, value in values.items():
                name = name[:_MAX_NAME_CHARS]
                if name not in by_name and len(by_name) < MAX_NAMES:
                    by_name[name] = Series()
                if name in by_name:
                    by_name[name].add(value, step)
                elif self._warned_in != cell:
                    self._warned_in, refused = cell, name
        if refused:  # Not worth ending a training run for.
            message = f"nbdist.log plots {MAX_NAMES} names in a cell: {refused!r} and any"
            print(message, "further ones are left out.", file=sys.stderr)

    def curves(self, asked: GetCurves) -> dict[str, Curve]:
        with self._lock:
            return {
                name: deepcopy(it.curve) for name, it in self._cells.get(asked.cell, {}).items()
            }

    def offer(self) -> None:
        """Send, unless the notebook has yet to answer: nothing piles up while it is away."""
        if self._answer is None or self._answer.done():
            self.flush()

    def flush(self) -> None:
        with self._lock:
            changed, self._changed = self._changed, set()
            for cell, by_name in self._cells.items():
                if cell in changed and by_name:
                    curves = {name: series.curve for name, series in by_name.items()}
                    self._answer = self._host.call(Logged(cell, curves))
