"""Receives what `nbdist.log` recorded, and keeps each cell's plot up to date."""

from functools import cache
from weakref import WeakKeyDictionary

from nbdist.cluster.runs import Run, Runs
from nbdist.cluster.server import Hub
from nbdist.net.switchboard import Caller
from nbdist.output.merge import Bundle
from nbdist.protocol.insight import Curve, Logged

_MAX_PLOTS = 24  # Each rank may log under names of its own.

Curves = dict[str, dict[int, Curve]]  # By name, then by rank.


class Metrics:
    def __init__(self, hub: Hub, runs: Runs) -> None:
        self._runs = runs
        self._curves: WeakKeyDictionary[Run, Curves] = WeakKeyDictionary()
        hub.board.on(Logged, self._on_logged)

    def _on_logged(self, logged: Logged, caller: Caller) -> None:
        caller.reply()
        if (run := self._runs.run_for(logged.cell, caller.rank)) is None:
            return
        # A copy, since another thread may be drawing the last one.
        curves = dict(self._curves.get(run, {}))
        for name, curve in logged.curves.items():
            if name in curves or len(curves) < _MAX_PLOTS:
                curves[name] = curves.get(name, {}) | {caller.rank: curve}
        self._curves[run] = curves
        run.output.set_figure(cache(lambda: _draw(curves)))


def _draw(curves: Curves) -> Bundle:
    from nbdist.features.metrics.picture import draw_metrics

    return draw_metrics(curves)
