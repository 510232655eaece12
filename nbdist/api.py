"""`nbdist.Cluster`: what the magics call, and what a script can use without IPython.

It puts the core and the features together. Pictures are imported on first use, for a quick start.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nbdist.cluster.abandoned import end_abandoned
from nbdist.cluster.background import interrupt, wait
from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.ports import this_notebook
from nbdist.cluster.runs import Run, Solo
from nbdist.cluster.session import Install, Session
from nbdist.cluster.settings import Settings
from nbdist.cluster.status import RankStatus, collect
from nbdist.errors import NbdistError
from nbdist.features.advice import on_cluster as advice
from nbdist.features.checkpoints import on_cluster as checkpoints
from nbdist.features.files import on_cluster as files
from nbdist.features.install import on_cluster as packages
from nbdist.features.map import on_cluster as maps
from nbdist.features.metrics import on_cluster as metrics
from nbdist.features.relay import on_cluster as relay
from nbdist.features.replay.on_cluster import Replay
from nbdist.features.resync.on_cluster import resync
from nbdist.features.scripts.on_cluster import job_that_runs
from nbdist.features.share import on_cluster as share
from nbdist.features.values import on_cluster as values_feature
from nbdist.output.screen import Screen
from nbdist.ranks import RankSpec, name_ranks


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
        port: int | None = None,
        timeout: float | None = None,
        backend: str = "auto",
        env: Mapping[str, str] | None = None,
        plain: bool = False,
        compress: bool = False,
    ) -> None:
        settings = Settings.checked(
            n, remote, gpus, device, address, port, backend, env, plain, compress=compress
        )
        self._start(settings, Screen(), timeout, lambda host: None)

    def _start(
        self, settings: Settings, screen: Screen, timeout: float | None, install_more: Install
    ) -> None:
        def install(host: ClusterHost) -> None:
            for feature in (advice, checkpoints, metrics, relay):
                feature.install(host)
            self._files = files.install(host)
            self._packages = packages.install(host)
            self._maps = maps.install(host, this_notebook().path)
            self._replay = Replay(host, lambda run: metrics.recall(host, run))
            self._sharing = share.install(host, self._files.reload)
            install_more(host)

        self._session = Session.start(settings, screen, timeout, install)
        self._host = self._session.host
        self._sharing.resume()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def world_size(self) -> int:
        return self._host.membership.size

    def run(
        self,
        code: str,
        ranks: RankSpec = None,
        *,
        timeout: float | None = None,
        background: bool = False,
        show: bool = False,
        solo: bool = False,
        together: bool = False,
    ) -> Result:
        """Run a cell, showing its output as it comes. Raises RemoteError if a rank fails.

        With `solo`, each rank is a world of one for this cell. With `together`, the ranks run it
        as one computer, and share the batches of Trainer and Lightning.
        """
        if timeout is not None and not timeout > 0:
            raise NbdistError("A time limit is a number of seconds above zero.")
        if background and (timeout or show):
            raise NbdistError(
                "--background takes no --timeout or --show: %dist_interrupt stops it."
            )
        if solo and together:
            raise NbdistError(
                "Choose one: --solo gives each rank a job of its own, and --together one for all."
            )
        work = Solo(code, together) if solo or together else code
        if background:
            return _result(self._host.begin_in_background(work, ranks))
        if show:
            from nbdist.features.timeline.on_cluster import run_and_show

            return _result(run_and_show(self._host, work, ranks, timeout))
        return _result(self._host.run(work, ranks, timeout=timeout))

    def run_script(self, path: str | Path, arguments: Sequence[str] = ()) -> Result:
        """Send a torchrun-style script, and run it on all ranks as `__main__`."""
        return _result(self._host.run(job_that_runs(Path(path), arguments)))

    def map(
        self,
        function: str | Callable[[Any], Any],
        items: Iterable[Any],
        ranks: RankSpec = None,
        *,
        name: str = "results",
        rest: bool = False,
        keep_going: bool = False,
        batch: int | None = None,
        background: bool = False,
        _line: str = "",
    ) -> Any:
        """Call `function`, or the ranks' own of that name, on each item, on whichever is free.

        Returns the results in order. An error, or Stop, has the finished ones as `.results`, and
        `rest` then runs the others. With `background`, `wait` puts them in `results[name]`.
        """
        options = maps.Options(name, rest, keep_going, batch, background, _line)
        return self._maps.map(function, items, ranks, options)

    @property
    def results(self) -> MutableMapping[str, Any]:
        """The latest map's results, for each `name`."""
        return self._maps.shelf.variables

    def wait(self) -> Result:
        """Follow the cells that run, or ran, in the background. Returns the last one's output."""
        if self._maps.report_unattended() and not self._host.runs.awaiting_wait():
            self._host.say_drops()
            return Result("", {})
        run = wait(self._host)
        return _result(run) if run else Result("", {})

    def output(self, cell: int | None = None) -> Result:
        """Show a cell's output again, and raise its error: the last that had any, by default."""
        return _result(self._replay.show(cell))

    def interrupt(self) -> None:
        """Empty the queue, and stop all that runs. Raises RemoteError if a rank will not stop."""
        interrupt(self._host)

    def status(self, stacks: bool = False) -> list[RankStatus]:
        """Answers even while the ranks are busy. `stacks` adds where the busy ones are."""
        return collect(self._host, stacks)

    def restart(self, ranks: RankSpec = None) -> None:
        """Give these ranks fresh kernels. The others keep their variables."""
        restarted = self._session.restart(ranks)
        self._host.screen.say(f"Restarted {name_ranks(restarted)}, with no variables.")
        if len(restarted) < self.world_size:
            self._host.screen.say("`%dist_resync NAME…` copies the other ranks' variables there.")
        self._host.say_notices()

    def resize(
        self, n: int | None = None, *, remote: int | None = None, timeout: float | None = None
    ) -> None:
        """Grow to these numbers of ranks, or drop ranks that are gone. Variables are kept."""
        self._session.resize(self._host.settings.resized(n, remote), timeout)

    def remove(self, ranks: RankSpec) -> None:
        """End these ranks. The others keep their variables, and are numbered again in order."""
        self._maps.secure_results()
        self._session.remove(ranks)

    def resync(self, *names: str, source: int | None = None) -> None:
        """Copy these variables to all ranks from `source`, or the lowest rank that has them."""
        resync(self._host, names, source)

    def push(
        self, values: Mapping[str, Any], ranks: RankSpec = None, *, scatter: bool = False
    ) -> None:
        """Set these variables on the ranks, on CPU. `scatter` gives each rank its part."""
        values_feature.push(self._host, values, ranks, scatter)

    def pull(self, name: str, ranks: RankSpec = None) -> Any:
        """A variable, on CPU: its value from one rank, or a list in rank order from several."""
        return values_feature.pull(self._host, name, ranks)

    def upload(self, *paths: str | Path, name: str | None = None) -> None:
        """Copy what has changed to each machine's working folder. `name` is `--as`.

        "hf://ORG/NAME" and "hf://datasets/ORG/NAME" go into each machine's Hugging Face cache.
        """
        self._files.upload(list(paths), name)

    def share(
        self, *folders: str | Path, name: str | None = None, stop: bool = False
    ) -> dict[str, Path]:
        """Keep folders the same here and on every machine. Returns all that are, by name."""
        return self._sharing.share(folders, name, stop)

    def download(self, path: str | Path, ranks: RankSpec = 0, *, to: str | Path = ".") -> None:
        """Copy a file or folder from these ranks' working folder."""
        self._files.download(path, ranks, to)

    def install(self, *names: str, requirements: str | Path | Sequence[str | Path] = ()) -> None:
        """Install packages on every machine, at this Python's versions. `requirements` is `-r`.

        With neither, list the libraries whose versions differ between the ranks.
        """
        files = [requirements] if isinstance(requirements, str | Path) else requirements
        self._packages.install(names, files)

    def timeline(self, save: str | Path | None = None) -> None:
        """Show where the last cell's time went. `save` also writes a Chrome trace."""
        from nbdist.features.timeline.on_cluster import show_timeline

        show_timeline(self._host, save)

    def bench(self, parameters: int | None = None) -> None:
        """Show the links' and all_reduce's speed, and a step's cost for so many parameters."""
        from nbdist.features.bench.on_cluster import bench

        bench(self._host, parameters)

    def shutdown(self, *, abandoned: int | None = None) -> None:
        """End the ranks and free the ports. Remote workers go back to waiting.

        With `abandoned`, end only the ranks of the notebook that is gone from that port.
        """
        if abandoned is not None:
            self._host.screen.say(end_abandoned(self._host, abandoned))
            return
        self._maps.secure_results()
        self._sharing.forget()
        self._session.shutdown()


class NotebookCluster(Cluster):
    """The magics' cluster, with their screen and the features that need IPython."""

    def __init__(
        self, settings: Settings, screen: Screen, timeout: float | None, install: Install
    ) -> None:
        self._start(settings, screen, timeout, install)
        self.session, self.host, self.replay = self._session, self._host, self._replay

    def put_results_in(self, variables: MutableMapping[str, Any]) -> None:
        self._maps.shelf.variables = variables


def _result(run: Run) -> Result:
    return Result(run.output.text(), {rank: run.output.text_of(rank) for rank in run.cell.ranks})
