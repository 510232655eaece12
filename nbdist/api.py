"""`nbdist.Cluster`: what the magics call, and what a script can use without IPython."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nbdist.cluster.diagnosis import without_colour
from nbdist.cluster.runs import Run
from nbdist.cluster.session import Session
from nbdist.cluster.settings import Settings
from nbdist.cluster.status import RankStatus, stop_errands
from nbdist.errors import NbdistError, RemoteError
from nbdist.features.scripts import on_cluster as scripts
from nbdist.output.screen import Screen
from nbdist.protocol.frames import DEFAULT_PORT
from nbdist.ranks import RankSpec, name_ranks, parse_ranks


@dataclass(frozen=True)
class Result:
    """What a cell showed."""

    text: str  # Labelled and merged, as on the screen.
    by_rank: dict[int, str]


class Cluster:
    """Ranks on this and other machines, in one process group.

    Blocks until they have all joined. The arguments are `%dist_init`'s flags.

        with nbdist.Cluster(2) as cluster:
            cluster.run("x = torch.ones(1); dist.all_reduce(x); print(x)")
    """

    def __init__(
        self,
        n: int | None = None,
        *,
        remote: int = 0,
        gpus: Sequence[int] | None = None,
        device: str = "auto",
        address: str | None = None,
        port: int = DEFAULT_PORT,
        timeout: float | None = None,
        backend: str = "auto",
        env: Mapping[str, str] | None = None,
        plain: bool = False,
    ) -> None:
        settings = Settings.checked(n, remote, gpus, device, address, port, backend, env, plain)
        self._session = Session.start(settings, Screen(), timeout)

    @classmethod
    def _around(cls, session: Session) -> Self:
        cluster = cls.__new__(cls)
        cluster._session = session
        return cluster

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def world_size(self) -> int:
        return self._session.settings.size

    def run(
        self,
        code: str,
        ranks: RankSpec = None,
        *,
        timeout: float | None = None,
        background: bool = False,
        show: bool = False,
    ) -> Result:
        """Run a cell, showing its output as it comes. Raises RemoteError if a rank fails."""
        session = self._session
        if timeout is not None and not timeout > 0:
            raise NbdistError("A time limit is a number of seconds above zero.")
        if background and (timeout or show):
            raise NbdistError(
                "--background takes no --timeout or --show: %dist_interrupt stops it."
            )
        if show:
            session.insight.check_guarded("--show")
        chosen = session.select(ranks)
        run = session.runs.prepare(session.screen.cell_number(), chosen, capture=show)
        if background:
            session.runs.begin_unfollowed(run, code)
            session.screen.say(
                f"Cell {run.cell.number} runs in the background on {name_ranks(chosen)}: "
                "%dist_wait follows it, and %dist_interrupt stops it."
            )
        else:
            session.follower(run).follow(code, timeout)
        if show:
            session.insight.show(run)
        return _result(run)

    def run_script(self, path: str | Path, arguments: Sequence[str] = ()) -> Result:
        """Send a torchrun-style script, and run it on all ranks as `__main__`."""
        return self.run(scripts.cell_that_runs(Path(path), arguments))

    def wait(self) -> Result:
        """Follow the cells that run, or ran, in the background. Returns the last one's output."""
        result = Result("", {})
        if not (runs := self._session.unclaimed()):
            self._session.screen.say("Nothing is running.")
        for run in runs:
            self._session.follower(run).follow()
            result = _result(run)
        return result

    def interrupt(self) -> None:
        """Stop all that the ranks are running. Raises RemoteError if a rank will not stop."""
        session = self._session
        session.hub.check_open()
        runs = list(dict.fromkeys(list(session.runs.busy.values())))
        errands = stop_errands(session.hub)
        if errands or not runs:
            session.screen.say("\n".join(errands) or "Nothing is running.")
        for run in runs[1:]:
            session.runs.stop(run)
        for run in runs:
            lines = session.follower(run).stop()
            if not run.done:
                raise RemoteError(without_colour("\n".join(lines)), sorted(run.execution.running))
            session.screen.say("\n".join([f"Stopped cell {run.cell.number}.", *lines]))

    def status(self, stacks: bool = False) -> list[RankStatus]:
        """Answers even while the ranks are busy. `stacks` adds where the busy ones are."""
        return self._session.status(stacks)

    def restart(self, ranks: RankSpec = None) -> None:
        """Give these ranks fresh kernels. The others keep their variables."""
        restarted = self._session.restart(ranks)
        self._session.screen.say(f"Restarted {name_ranks(restarted)}, with no variables.")

    def resync(self, *names: str, source: int = 0) -> None:
        """Copy these models' or optimizers' state from rank `source` to the others."""
        parse_ranks(source, self.world_size)
        self.run(scripts.cell_that_resyncs(names, source))
        self._session.screen.say(f"All ranks now have rank {source}'s {', '.join(names)}.")

    def push(
        self, values: Mapping[str, Any], ranks: RankSpec = None, *, scatter: bool = False
    ) -> None:
        """Set these variables on the ranks, on CPU. `scatter` gives each rank its part."""
        self._session.sharing.push(values, ranks, scatter)

    def pull(self, name: str, ranks: RankSpec = None) -> Any:
        """A variable, on CPU: its value from one rank, or a list in rank order from several."""
        return self._session.sharing.pull(name, ranks)

    def upload(self, *paths: str | Path) -> None:
        """Copy files and folders to each machine's working folder, if they have changed."""
        self._session.sharing.upload(paths)

    def download(self, path: str | Path, ranks: RankSpec = 0, *, to: str | Path = ".") -> None:
        """Copy a file or folder from these ranks' working folder."""
        self._session.sharing.download(path, ranks, to)

    def timeline(self, save: str | Path | None = None) -> None:
        """Show where the last cell's time went. `save` also writes a Chrome trace."""
        self._session.insight.timeline(save)

    def bench(self, parameters: int | None = None) -> None:
        """Show the links' and all_reduce's speed, and a step's cost for so many parameters."""
        self._session.insight.bench(parameters)

    def shutdown(self) -> None:
        """End the ranks and free the ports. Remote workers go back to waiting."""
        self._session.shutdown()


def _result(run: Run) -> Result:
    return Result(run.output.text(), {rank: run.output.text_of(rank) for rank in run.cell.ranks})
