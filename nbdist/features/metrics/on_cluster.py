"""Receives what `nbdist.log` recorded, and keeps each cell's plot up to date."""

import threading
from contextlib import suppress
from functools import cache
from weakref import WeakKeyDictionary

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.runs import Run
from nbdist.errors import NbdistError
from nbdist.features.metrics.messages import Curve, GetCurves, Logged
from nbdist.net.dispatcher import Caller
from nbdist.output.merge import Bundle

_MAX_PLOTS = 24  # Each rank may log under names of its own.
_ANSWER_SECONDS = 10

Curves = dict[str, dict[int, Curve]]  # By name, then by rank.

_plots: WeakKeyDictionary[Run, Curves] = WeakKeyDictionary()
_lock = threading.Lock()


def install(host: ClusterHost) -> None:
    def on_logged(logged: Logged, caller: Caller) -> None:
        caller.reply()
        if run := host.run_for(logged.cell, caller.rank):
            _add(run, caller.rank, logged.curves)

    host.on(Logged, on_logged)


def recall(host: ClusterHost, run: Run) -> None:
    """Fetch the plot of a cell from before the notebook restarted."""
    present = host.membership.ranks_in("idle", "busy")
    for rank, answer in host.messenger.call(present, GetCurves(run.cell.id)).items():
        with suppress(NbdistError):  # The other ranks' curves are still worth showing.
            if curves := host.messenger.gather({rank: answer}, _ANSWER_SECONDS)[rank]:
                _add(run, rank, curves)


def _add(run: Run, rank: int, news: dict[str, Curve]) -> None:
    with _lock:
        curves = dict(_plots.get(run, {}))  # A copy, since another thread may be drawing the last.
        for name, curve in news.items():
            if name in curves or len(curves) < _MAX_PLOTS:
                curves[name] = curves.get(name, {}) | {run.number_then(rank): curve}
        _plots[run] = curves
        run.output.set_figure(cache(lambda: _draw(curves)))


def _draw(curves: Curves) -> Bundle:
    from nbdist.features.metrics.picture import draw_metrics

    return draw_metrics(curves)
