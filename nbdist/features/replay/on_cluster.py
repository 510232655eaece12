"""Finds a cell's output in the notebook's record or else in the agents', and shows it again."""

from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Member
from nbdist.cluster.roster_events import Admit
from nbdist.cluster.runs import Run
from nbdist.errors import NbdistError
from nbdist.features.replay.messages import Recall, Recalled, RecallUnshown
from nbdist.net.dispatcher import Caller
from nbdist.output.snapshot import restore_snapshot
from nbdist.wording import first_few

_EARLIER_KEPT = 32
_LAST_RECALL_SECONDS = 5  # A frozen worker must not hold up the shutdown.


class Replay:
    def __init__(self, host: ClusterHost, complete: Callable[[Run], object]) -> None:
        """`complete` adds to a recalled run what no transcript holds, such as its plot."""
        self._host, self._complete = host, complete
        self._unasked: dict[bytes, int] = {}  # By member, its last cell from an earlier notebook.
        self._earlier: dict[Run, ClusterHost] = {}  # Of the clusters before this one.
        host.listen(Admit, lambda it: self._on_admit(it.member))
        host.on(Recalled, self._on_recalled)

    def inherit(self, earlier: "Replay") -> None:
        """Go on keeping the output of a cluster that was shut down."""
        self._earlier = dict(list(earlier._kept().items())[-_EARLIER_KEPT:])

    def recall_before_shutdown(self) -> None:
        """The workers' record of an earlier notebook's cells ends with their ranks."""
        asked = [self._host.messenger.call_agent(*due) for due in self._recalls_due()]
        wait(asked, _LAST_RECALL_SECONDS)

    def show(self, number: int | None) -> Run:
        """The cell with that number, or else the last one that has something to show."""
        if not self._host.closed:
            self._recall_the_rest()
            self._host.say_notices()
        kept = self._kept()
        runs = _choose(list(kept), number)
        for run in runs:
            host = kept[run]
            if run.recalled and not host.closed:
                self._complete(run)
            if run.done or not host.closed:
                host.follow(run)
            else:
                host.screen.viewer(run.output).finish()
                host.screen.say(f"The cluster was shut down before cell {run.cell.number} ended.")
        return runs[-1]

    def _kept(self) -> dict[Run, ClusterHost]:
        """Those that have something to show, the oldest first."""
        own = (run for run in self._host.runs.kept() if run.has_something_to_show)
        return self._earlier | dict.fromkeys(own, self._host)

    def _recall_the_rest(self) -> None:
        for member, recall in self._recalls_due():
            with suppress(NbdistError):  # The other machines' output is still worth showing.
                self._host.messenger.ask_agent(member, recall)
                del self._unasked[member.id]

    def _recalls_due(self) -> list[tuple[Member, Recall]]:
        return [
            (member, Recall(last))
            for member in self._host.membership.machines
            if member.present and (last := self._unasked.get(member.id))
        ]

    def _on_admit(self, member: Member) -> None:
        if held := member.hello.held:
            self._unasked[member.id] = held.last_cell
        self._host.messenger.send_agent(member, RecallUnshown())

    def _on_recalled(self, recalled: Recalled, caller: Caller) -> None:
        run = self._host.runs.recall(recalled.cell)
        rank = run.number_then(caller.rank)
        if recalled.end and rank not in run.execution.running:
            run.execution.ends.setdefault(rank, recalled.end)
        with run.output.editing(rank) as transcript:
            restore_snapshot(transcript, recalled.output)


def _choose(runs: list[Run], number: int | None) -> list[Run]:
    """A cell may hold several `%distributed` lines. A restarted notebook repeats numbers."""
    if not (named := [run for run in runs if number in (None, run.cell.number)]):
        numbers = list(dict.fromkeys(str(run.cell.number) for run in reversed(runs)))
        if not numbers:
            raise NbdistError("No output is kept: no cell has shown anything on these ranks.")
        raise NbdistError(
            f"No output is kept for cell {number}. There is some for {first_few(numbers)}, "
            "and %dist_output alone shows the last."
        )
    last = named[-1]
    return [
        run for run in named if (run.cell.number, run.recalled) == (last.cell.number, last.recalled)
    ]
