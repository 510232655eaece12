"""The notebook's part in debugging: choosing the one rank that gets the prompt."""

import sys
from dataclasses import dataclass, field
from typing import Any

from nbdist.cluster.session import Session
from nbdist.errors import RemoteError, Stopped
from nbdist.net.switchboard import Caller
from nbdist.notebook.state import Notebook
from nbdist.protocol.habits import ClaimDebugger

_GRACE_SECONDS = 0.5  # For a lower rank on its way to the same line, so the choice is steady.


def send_post_mortems_to_ranks(notebook: Notebook) -> None:
    """Make `%debug` after a failed cell open on the rank that failed, not on nbdist's frames."""
    shell: Any = notebook.shell
    debug_here = shell.debugger

    def debugger(force: bool = False) -> None:
        error = getattr(sys, "last_value", None)
        run = notebook.session.runs.latest if notebook.has_cluster else None
        if not (force and run and isinstance(error, RemoteError | Stopped)):
            debug_here(force)
            return
        ranks = getattr(error, "ranks", ()) or run.cell.ranks
        notebook.cluster.run("%debug", min(ranks))

    shell.debugger = debugger


@dataclass
class _Claim:
    waiting: list[Caller] = field(default_factory=list)
    owner: int | None = None

    def settle(self) -> None:
        if self.owner is None:
            self.owner = min(caller.rank for caller in self.waiting)
        while self.waiting:
            self.waiting.pop().reply(self.owner)


class DebuggerClaims:
    """Gives each breakpoint of a cell to the lowest rank that reaches it. On the I/O thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._claims: dict[tuple[int, str], _Claim] = {}
        session.hub.board.on(ClaimDebugger, self._on_claim)

    def _on_claim(self, asked: ClaimDebugger, caller: Caller) -> None:
        busy = self._session.runs.busy
        cell, running = busy[caller.rank].cell, {run.cell.id for run in busy.values()}
        self._claims = {key: claim for key, claim in self._claims.items() if key[0] in running}
        claim = self._claims.setdefault((cell.id, asked.place), _Claim())
        claim.waiting.append(caller)
        if claim.owner is not None or caller.rank == min(cell.ranks):
            claim.settle()
        else:
            self._session.hub.loop.after(_GRACE_SECONDS, claim.settle)
