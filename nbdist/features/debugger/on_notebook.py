"""The notebook's part in debugging: choosing the one rank that gets the prompt."""

import sys
from dataclasses import dataclass, field

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import RemoteError, Stopped
from nbdist.features.debugger.messages import POST_MORTEM, ClaimDebugger
from nbdist.frontend.notebook_host import NotebookHost
from nbdist.net.dispatcher import Caller
from nbdist.protocol.reports import Cell

_GRACE_SECONDS = 0.5  # For a lower rank on its way to the same line, so the choice is steady.


def install(host: NotebookHost) -> None:
    def debugger(force: bool = False) -> None:
        """`%debug` after a failed cell opens on the rank that failed, not on nbdist's frames."""
        error, cluster = getattr(sys, "last_value", None), host.cluster
        run = cluster.runs.latest if cluster else None
        if force and cluster and run and isinstance(error, RemoteError | Stopped):
            cluster.run("%debug", min(getattr(error, "ranks", ()) or run.cell.ranks))
        else:
            debug_here(force)

    debug_here = host.patches.set(host.shell, "debugger", debugger)
    host.on_cluster(_Claims)


@dataclass
class _Claim:
    waiting: list[Caller] = field(default_factory=list)
    owner: int | None = None

    def settle(self) -> None:
        if self.owner is None:
            self.owner = min(caller.rank for caller in self.waiting)
        while self.waiting:
            self.waiting.pop().reply(self.owner)


class _Claims:
    """Gives each breakpoint of a cell to the lowest rank that reaches it. On the I/O thread."""

    def __init__(self, cluster: ClusterHost) -> None:
        self._cluster = cluster
        self._claims: dict[tuple[int, str], _Claim] = {}
        cluster.on(ClaimDebugger, self._on_claim)

    def _on_claim(self, asked: ClaimDebugger, caller: Caller) -> None:
        seats = self._cluster.membership.seats
        cell, running = seats[caller.rank].cell, {seat.cell.id for seat in seats if seat.cell}
        assert cell, "A rank debugs only in a cell."
        self._claims = {key: claim for key, claim in self._claims.items() if key[0] in running}
        claim = self._claims.setdefault((cell.id, asked.place), _Claim())
        claim.waiting.append(caller)
        if asked.place == POST_MORTEM and claim.owner is None:
            claim.owner = self._culprit(cell)
        if claim.owner is not None or caller.rank == min(cell.ranks):
            claim.settle()
        else:
            self._cluster.later(_GRACE_SECONDS, claim.settle)

    def _culprit(self, cell: Cell) -> int | None:
        """The rank that raised the last error. Those that waited for it have tracebacks too."""
        for run in reversed(self._cluster.runs.kept()):
            if run.execution.failed:
                raised = [rank for rank, end in run.execution.ends.items() if end.is_cause]
                return min((it for it in cell.ranks if run.number_then(it) in raised), default=None)
        return None
