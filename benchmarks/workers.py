"""What a supervisor costs: a second notebook, an update, packages, and idling. Needs root."""

import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.figures import at_most, report, timed
from nbdist.agent.finding_notebook import EAGER_SECONDS
from tests.support.namespaces import Host, network
from tests.support.notebook import Notebook
from tests.support.releases import LaterRelease
from tests.support.waiting import wait_for
from tests.support.workers import SUM, Worker, joined

INIT = "%dist_init --remote 1 --device cpu"
ROUNDS = 3
IDLE_SECONDS = 38  # Four looks by mDNS.


def measure(folder: Path) -> None:
    with network(2) as (laptop, pc), ExitStack() as stack:

        def open_notebook(name: str, **env: str) -> Notebook:
            env["NBDIST_HOME"] = str(folder / "keys")
            return stack.enter_context(Notebook(folder / name, host=laptop, env=env))

        first, second = open_notebook("first"), open_notebook("second")
        updated = open_notebook("updated", **LaterRelease(folder / "clone", "later").env)
        worker, _ = stack.enter_context(joined(first, INIT, folder, {"host": pc}))

        def end(*notebooks: Notebook) -> None:
            for notebook in notebooks:
                notebook.run("%dist_shutdown")
            wait_for(lambda: not worker.agents, "the worker to be idle")

        _measure_installing(first)
        end(first)
        _measure_starts(first, second, updated, end, folder / "pc0-home" / "updates")
        _measure_idling(worker, laptop, pc)


def _measure_installing(notebook: Notebook) -> None:
    """The first time is the slowest, as the agent then imports its part."""
    line = "%dist_install peft transformers"
    first, *later = (timed(lambda: notebook.run(line)) for _ in range(1 + ROUNDS))
    assert notebook.run(line).text == "[rank 0] Nothing to install."
    figures = {"first": first, "later": statistics.median(later)}
    report("%dist_install with nothing to do", figures, "s", at_most(1, first, " s"))


def _first_collective(notebook: Notebook) -> float:
    return timed(lambda: (notebook.run(INIT), notebook.on_ranks(SUM)))


def _measure_starts(
    first: Notebook, second: Notebook, updated: Notebook, end: Callable[..., None], updates: Path
) -> None:
    def beside_the_first() -> float:
        seconds = _first_collective(second)
        end(first, second)
        return seconds

    def with_an_update() -> float:
        shutil.rmtree(updates, ignore_errors=True)
        seconds = _first_collective(updated)
        end(updated)
        return seconds

    steps = {
        "first": partial(_first_collective, first),
        "second": beside_the_first,
        "update": with_an_update,
    }
    rounds = [{name: step() for name, step in steps.items()} for _ in range(ROUNDS)]
    one, two, update = (statistics.median(it[name] for it in rounds) for name in steps)
    what = "%dist_init and a first collective"
    report(what, {"first notebook": one, "second": two}, "s", at_most(1.2, two / one))
    report(what, {"same code": one, "with an update": update}, "s", at_most(5, update - one, " s"))


def _measure_idling(served: Worker, laptop: Host, pc: Host) -> None:
    with (
        Worker(served.folder, laptop.address, host=pc) as with_address,
        Worker(served.folder, host=pc) as searching,
    ):
        with_address.wait_for_text("Waiting for the notebook")
        searching.wait_for_text("Looking for a notebook")
        time.sleep(EAGER_SECONDS + 1)
        workers = {
            "between notebooks": served,
            "given an address": with_address,
            "searching": searching,
        }
        processes = {name: psutil.Process(it.process.pid) for name, it in workers.items()}
        before = {name: sum(it.cpu_times()[:2]) for name, it in processes.items()}
        time.sleep(IDLE_SECONDS)
        load = {
            name: 100 * (sum(it.cpu_times()[:2]) - before[name]) / IDLE_SECONDS
            for name, it in processes.items()
        }
        memory = {name: it.memory_info().rss / 1e6 for name, it in processes.items()}
    report("an idle worker's memory", memory, "MB", at_most(50, max(memory.values()), " MB"))
    report("its share of a core", load, "%", at_most(0.2, max(load.values()), "%"))
