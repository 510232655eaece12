"""Asks the ranks what they did, and shows it. Pictures are imported late, for a quick start."""

import json
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from nbdist.cluster.diagnosis import name_with_hosts
from nbdist.cluster.following import Follower
from nbdist.cluster.runs import Run
from nbdist.errors import NbdistError
from nbdist.features.metrics.on_cluster import Metrics
from nbdist.output.cell_output import CellOutput
from nbdist.output.merge import Bundle
from nbdist.output.screen import Screen, Viewer
from nbdist.protocol.insight import GetJournal, Measured
from nbdist.protocol.reports import Journal

if TYPE_CHECKING:
    from nbdist.cluster.session import Session

_HELPERS = "__import__('nbdist.features.journal.on_rank').runtime.insight"
_ANSWER_SECONDS = 10
_NEEDS_GUARD = (
    "needs nbdist's guard, and this cluster uses torch's own group (--plain or --backend nccl), "
    "which records nothing: run %dist_shutdown, then %dist_init without that flag."
)


class Insight:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._metrics = Metrics(session.hub, session.runs)
        self._measured: dict[int, Measured] = {}
        session.hub.board.on(Measured, lambda it, caller: self._measured.update({caller.rank: it}))

    def show(self, run: Run) -> None:
        """Draw the operations of a cell that has just ended."""
        from nbdist.pictures.diagram import draw_cell

        journals, note = self._journals(run)
        self._display(draw_cell(journals, self._hosts()))
        if note:
            self._session.screen.say(note)

    def draw_apart(self, source: str) -> Bundle:
        """Run one operation on all ranks, away from their variables, and return its picture."""
        from nbdist.pictures.diagram import draw_scene
        from nbdist.pictures.scenes import scenes_of

        self.check_guarded("Drawing an operation")
        journals, _ = self._journals(self._call_on_ranks("run_apart", source, capture=True))
        scene = scenes_of(journals)[0]
        scene.where = ""
        return draw_scene(scene, self._hosts())

    def timeline(self, save: str | Path | None = None) -> None:
        from nbdist.pictures.timeline import draw_timeline
        from nbdist.pictures.trace import chrome_trace

        self.check_guarded("%dist_timeline")
        if (run := self._session.runs.latest) is None:
            raise NbdistError("No cell has run on the ranks yet: run a %%distributed cell first.")
        title = f"Cell {run.cell.number}{'' if run.done else ', so far'}"
        journals, note = self._journals(run)
        if not run.done:
            note += " A wait that has not ended counts as computing: %dist_status shows those."
        self._display([draw_timeline(journals, self._hosts(), title, note)])
        if save is None:
            return
        trace = json.dumps(chrome_trace(journals, self._hosts(), run.cell.number))
        try:
            Path(save).expanduser().write_text(trace, encoding="utf-8")
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise NbdistError(
                f"Cannot write {save} ({reason}): give a file name in a folder that exists."
            ) from None
        self._session.screen.say(f"Saved {save}: https://ui.perfetto.dev opens it.")

    def bench(self, parameters: int | None = None) -> None:
        """`parameters` is the size of the model to estimate a step for."""
        from nbdist.features.bench.picture import draw_bench

        session = self._session
        if session.settings.size < 2:
            raise NbdistError("%dist_bench measures between ranks: start a cluster of two or more.")
        session.select(None)
        panel = session.screen.panel()
        self._measured.clear()
        try:
            panel.show(Bundle.of_text("Measuring the links and all_reduce…"))
            self._call_on_ranks("run_bench", self._pairs())
        except BaseException:
            panel.show(Bundle.of_text("The measurement did not finish."))
            raise
        pairs = [pair for _, it in sorted(self._measured.items()) for pair in it.pairs]
        transport = form.transport if (form := session.formation.form) else ""
        first, *rest = draw_bench(
            pairs, self._measured[0].all_reduce, self._hosts(), transport, parameters
        )
        panel.show(first)
        self._display(rest)

    def check_guarded(self, what: str) -> None:
        self._session.hub.check_open()
        if self._session.settings.plain:
            raise NbdistError(f"{what} {_NEEDS_GUARD}")

    def _pairs(self) -> list[tuple[int, int]]:
        """A rank from each of two machines, or two ranks that share one."""
        machines: dict[tuple[str, str], list[int]] = {}
        for rank, host in sorted(self._session.hub.hosts.items()):
            machines.setdefault((host.name, host.address), []).append(rank)
        within = [(ranks[0], ranks[1]) for ranks in machines.values() if len(ranks) > 1]
        return [*combinations((ranks[0] for ranks in machines.values()), 2), *within]

    def _call_on_ranks(self, helper: str, argument: object, capture: bool = False) -> Run:
        """As a cell, so that Stop and the guard's diagnoses work as they do for any other."""
        session = self._session
        ranks = session.select(None)
        devices = [session.formation.seated[rank].device for rank in ranks]
        run = session.runs.prepare(session.screen.cell_number(), ranks, capture)
        follower = Follower(session.hub, session.runs, _NoScreen(), run)
        follower.follow(f"{_HELPERS}.{helper}({devices!r}, {argument!r})")
        return run

    def _journals(self, run: Run) -> tuple[dict[int, Journal], str]:
        """On the notebook's clock, with a sentence on the ranks that have none to give."""
        from nbdist.pictures.timeline import on_notebook_clock

        hub, ready = self._session.hub, self._session.formation.ready
        present = [rank for rank in run.cell.ranks if rank in ready and hub.is_reachable(rank)]
        asked = hub.call(present, GetJournal(run.cell.id), Journal | None)
        journals = {
            rank: on_notebook_clock(journal, hub.seats[rank].clock_offset)
            for rank, journal in hub.gather(asked, _ANSWER_SECONDS).items()
            if journal
        }
        if not (missing := set(run.cell.ranks) - journals.keys()):
            return journals, ""
        note = f"No record from {name_with_hosts(missing, hub.hosts)}: restarted or out of reach."
        if not journals:
            raise NbdistError(f"{note} Run the cell again.")
        return journals, note

    def _hosts(self) -> dict[int, str]:
        return {rank: host.name for rank, host in self._session.hub.hosts.items()}

    def _display(self, bundles: Sequence[Bundle]) -> None:
        for bundle in bundles:
            self._session.screen.panel().show(bundle)


class _NoViewer(Viewer):
    def refresh(self, note: str, now: bool = False) -> None:
        """Nothing is shown."""

    def finish(self, lingering: bool = False) -> None:
        """Nothing is shown."""


class _NoScreen(Screen):
    """For nbdist's own cells, which may run from a widget, where no cell could show output."""

    def viewer(self, output: CellOutput) -> Viewer:
        return _NoViewer(output)
