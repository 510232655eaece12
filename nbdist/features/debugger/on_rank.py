"""`breakpoint()` and `%debug` on a rank. The debugger talks through the relayed `input()`."""

import os
import pdb
import sys
from types import FrameType
from typing import Any

from nbdist.errors import NbdistError
from nbdist.features.debugger.messages import POST_MORTEM, ClaimDebugger
from nbdist.net.dispatcher import result_of
from nbdist.rank.rank_host import RankHost

_NO_TRACEBACK = (
    "Nothing to debug here: this rank's last cell did not fail. A rank keeps a traceback "
    "only until its next cell, so that the tensors in it are freed."
)


def install(host: RankHost) -> None:
    _Debugging(host)


class _Debugging:
    def __init__(self, host: RankHost) -> None:
        self._host, self._pid = host, os.getpid()
        self._owners: dict[str, int] = {}  # Which rank stops at each place, in this cell.
        self._is_tracing = self._is_post_mortem = False
        shell = host.shell
        # The default hook calls pdb.set_trace, so PYTHONBREAKPOINT keeps its meaning.
        host.patches.set(pdb, "set_trace", self._set_trace)
        host.patches.set(shell, "debugger", self._post_mortem)
        shell.events.register("post_run_cell", self._after_cell)

    def _set_trace(self, *, header: str | None = None, **_: object) -> None:
        frame = sys._getframe(1)
        if os.getpid() != self._pid or self._host.cell is None:
            print("breakpoint() was skipped: it works only in a running cell.", file=sys.stderr)
        elif self._claim(_place(frame)):
            if header:
                print(header)
            self._is_tracing = True
            self._new_debugger().set_trace(frame)

    def _post_mortem(self, force: bool = False) -> None:
        if not force:
            return
        error = getattr(sys, "last_value", None)
        if error is None or error.__traceback__ is None:
            print(_NO_TRACEBACK)
        elif self._claim(POST_MORTEM):
            self._is_post_mortem = True
            debugger = self._new_debugger()
            debugger.reset()
            debugger.interaction(None, error)

    def _new_debugger(self) -> Any:
        from nbdist.features.debugger.rank_pdb import RankDebugger  # Slow, and seldom needed.

        return RankDebugger(nosigint=True)

    def _claim(self, place: str) -> bool:
        """Whether this rank is the one to stop here. Several prompts at once would be unusable."""
        rank, cell = self._host.place.rank, self._host.cell
        if place not in self._owners:
            try:
                owner = result_of(self._host.call(ClaimDebugger(place)))
            except NbdistError:  # A Cluster in a script has nobody to choose: ranks take turns.
                owner = rank
            self._owners[place] = owner
            if place == POST_MORTEM:
                if owner != rank:
                    print(f"Debugging rank {owner}: `%distributed --ranks N %debug` picks another.")
            elif owner != rank:
                print(f"Only rank {owner} stops here: `if rank == N: breakpoint()` picks another.")
            elif cell and len(cell.ranks) > 1:
                print("Paused. Ranks that need this one wait for it: c continues, q ends the cell.")
        return self._owners[place] == rank

    def _after_cell(self, result: Any) -> None:
        if self._is_tracing:
            sys.settrace(None)
        error = result.error_in_exec if result else None
        if error is not None and not self._is_post_mortem:
            # IPython records only the errors that it draws, so not Stop or a mismatch.
            vars(sys).update(
                last_exc=error,
                last_type=type(error),
                last_value=error,
                last_traceback=error.__traceback__,
            )
        self._owners.clear()
        self._is_tracing = self._is_post_mortem = False


def _place(frame: FrameType) -> str:
    # Not the file's path, which differs from machine to machine.
    return f"{frame.f_code.co_qualname}:{frame.f_lineno}"
