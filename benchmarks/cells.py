"""How a remote cell feels, beside ipyparallel and nbdistributed.

`python -m benchmarks.cells` times only nbdist's small cells, beside a plain one.
"""

import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.figures import at_least, at_most, in_turns, report, timed
from benchmarks.tools import TOOLS, install_peers, notebook_in
from tests.support.notebook import Notebook

SMALL_CELL = "total = torch.ones(4); dist.all_reduce(total); print(total)"
_IDLE_SECONDS = 20


def measure(folder: Path) -> None:
    install_peers()
    starts = in_turns(
        3, {name: partial(_start, folder, name) for name in ("nbdist", "ipyparallel")}
    )
    report("start to first collective", starts, "s", at_most(0.5, _ratio(starts)))
    with ExitStack() as stack:
        notebooks = {name: stack.enter_context(notebook_in(folder / name)) for name in TOOLS}
        for name, notebook in notebooks.items():
            notebook.run(TOOLS[name].start)
        _small_cells(notebooks)
        _transfers({name: notebooks[name] for name in TOOLS if TOOLS[name].pull})
    _resting(folder / "resting")


def measure_alone(folder: Path) -> None:
    cells = {
        "a plain print": "print(1)",
        "a print on one rank": "%%distributed --ranks 0\nprint(1)",
        "a print on both": "%%distributed\nprint(1)",
        "an all_reduce and its print": f"%%distributed\n{SMALL_CELL}",
    }
    with notebook_in(folder) as notebook:
        notebook.run(TOOLS["nbdist"].start)
        times = in_turns(40, {name: partial(_whole, notebook, it) for name, it in cells.items()})
    for name, seconds in times.items():
        report(name, {"nbdist": seconds}, "ms", f"{seconds / times['a plain print']:.2f}x")


def _whole(notebook: Notebook, code: str) -> float:
    time.sleep(0.05)  # People do not run cells back to back.
    return timed(lambda: notebook.run(code))


def _ratio(figures: dict[str, float]) -> float:
    return figures["nbdist"] / figures["ipyparallel"]


def _start(folder: Path, name: str) -> float:
    with notebook_in(folder / f"start-{time.time_ns()}") as notebook:
        cells = TOOLS[name].start, f"{TOOLS[name].magic}\n{SMALL_CELL}"
        return timed(lambda: [notebook.run(cell) for cell in cells])


def _small_cells(notebooks: dict[str, Notebook]) -> None:
    def whole(name: str, code: str) -> float:
        return _whole(notebooks[name], code)

    def first_output(name: str) -> float:
        started = time.perf_counter()
        cell = notebooks[name].begin(
            f"{TOOLS[name].magic}\nimport time; print('go'); time.sleep(0.6)"
        )
        cell.wait_for_text("go")
        seen = time.perf_counter()
        cell.wait()
        return seen - started

    contenders = {
        name: partial(whole, name, f"{TOOLS[name].magic}\n{SMALL_CELL}") for name in TOOLS
    }
    times = in_turns(40, contenders | {"a plain print": partial(whole, "nbdist", "print(1)")})
    plain = at_most(1.5, times["nbdist"] / times["a plain print"])
    report("small cell", times, "ms", f"{at_most(0.75, _ratio(times))}; to the plain cell {plain}")
    times = in_turns(9, {name: partial(first_output, name) for name in TOOLS})
    report("first output", times, "ms", at_most(0.3, _ratio(times)))


def _transfers(notebooks: dict[str, Notebook]) -> None:
    for name, notebook in notebooks.items():
        notebook.run("import torch")
        notebook.run(f"{TOOLS[name].magic}\nbig = torch.rand(64 * 2**20)")
    for way in ("pull", "push"):
        moves = {
            name: partial(timed, partial(notebook.run, getattr(TOOLS[name], way)))
            for name, notebook in notebooks.items()
        }
        speeds = {name: 256 / seconds for name, seconds in in_turns(5, moves).items()}
        report(f"{way} 256 MiB", speeds, "MiB/s", at_least(3, _ratio(speeds)))


def _resting(folder: Path) -> None:
    with Notebook(folder, load=False) as notebook:
        notebook.run("pass")
        seconds = timed(lambda: notebook.run("%load_ext nbdist"))
        report("%load_ext", {"nbdist": seconds}, "s", at_most(0.2, seconds, " s"))
        notebook.run(TOOLS["nbdist"].start)
        cell = notebook.on_ranks(f"{SMALL_CELL}; import os; os.getpid()", "--ranks all")
        rank = psutil.Process(int(cell.text.split()[-1]))
        processes = {
            "notebook": psutil.Process(notebook.process.pid),
            "agent": psutil.Process(rank.ppid()),
            "rank": rank,
        }
        for process in processes.values():
            process.cpu_percent()
        time.sleep(_IDLE_SECONDS)
        loads = {name: process.cpu_percent() for name, process in processes.items()}
        report("idle", loads, "%", at_most(1, max(loads.values()), "%"))
        megabytes = processes["agent"].memory_info().rss / 1e6
        report("memory", {"agent": megabytes}, "MB", at_most(80, megabytes, " MB"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_alone(Path(scratch))
