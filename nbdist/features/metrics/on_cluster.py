"""Receives what `nbdist.log` recorded, and keeps each cell's plot up to date."""

from functools import cache
from weakref import WeakKeyDictionary

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.runs import Run
from nbdist.features.metrics.messages import Curve, Logged
from nbdist.net.switchboard import Caller
from nbdist.output.merge import Bundle

_MAX_PLOTS = 24  # Each rank may log under names of its own.

Curves = dict[str, dict[int, Curve]]  # By name, then by rank.


def install(host: ClusterHost) -> None:
    host.on(Logged, _Plots(host).on_logged)


class _Plots:
    def __init__(self, host: ClusterHost) -> None:
        self._host = host
        self._curves: WeakKeyDictionary[Run, Curves] = WeakKeyDictionary()

    def on_logged(self, logged: Logged, caller: Caller) -> None:
        caller.reply()
        if (run := self._host.run_for(logged.cell, caller.rank)) is None:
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
