"""More ranks and more output. The real ranks need root on Linux, for their hosts."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.cells import SMALL_CELL
from benchmarks.figures import at_most, report, timed
from benchmarks.link import cluster_on
from tests.support.namespaces import Host, network
from tests.support.notebook import Notebook
from tests.support.workers import JOIN_LINE, init_line

_CELLS = 100


def measure(folder: Path) -> None:
    for hosts, procs in ((2, 1), (2, 4), (8, 4)):
        with (
            network(1 + hosts) as (laptop, *pcs),
            cluster_on(folder / f"{hosts}x{procs}", laptop, pcs, procs) as notebook,
        ):
            _cells(f"{hosts * procs} ranks on {hosts} hosts", notebook)
            if (hosts, procs) == (2, 1):
                _output(notebook)
            if (hosts, procs) == (2, 4):
                _push(notebook, laptop)
    for ranks in (32, 256):
        _simulated(folder / f"simulated{ranks}", ranks)


def _cells(what: str, notebook: Notebook) -> None:
    kernel = psutil.Process(notebook.process.pid)
    blocks = len(notebook.on_ranks(SMALL_CELL).lines)
    cpu, memory = sum(kernel.cpu_times()[:2]), kernel.memory_info().rss
    times = [timed(lambda: notebook.on_ranks(SMALL_CELL)) for _ in range(_CELLS)]
    figures = {
        "cell": statistics.median(times),
        "notebook's CPU": (sum(kernel.cpu_times()[:2]) - cpu) / _CELLS,
    }
    growth = (kernel.memory_info().rss - memory) / _CELLS / 1024
    report(what, figures, "ms", f"{growth:.0f} KiB a cell; {blocks} line of output")


def _output(notebook: Notebook) -> None:
    kernel, times, sizes = psutil.Process(notebook.process.pid), {}, {}
    for lines in (20_000, 200_000, 2_000_000):
        code = f"for n in range({lines}): print(n)"
        times[f"{lines:,} lines"] = timed(lambda code=code: notebook.on_ranks(code))
        sizes[f"{lines:,} lines"] = kernel.memory_info().rss / 2**20
    few, more, most = times.values()
    report("output from each of 2 ranks", times, "s", at_most(10, max(more / few, most / more)))
    report("the notebook's memory afterwards", sizes, "MiB")


def _push(notebook: Notebook, laptop: Host) -> None:
    def sent() -> int:
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return int(subprocess.check_output(laptop.command(["cat", counter])))

    notebook.run("value = bytes(64 * 2**20)")
    before = sent()
    notebook.run("%dist_push value")
    copies = (sent() - before) / 2**26
    report("push to 8 ranks on 2 hosts", {"sent": copies}, "copies", at_most(2.1, copies))


def _simulated(folder: Path, ranks: int) -> None:
    with Notebook(folder) as notebook:
        waiting = notebook.begin(init_line(ranks))
        address, code = waiting.wait_for_text(JOIN_LINE).groups()
        command = [sys.executable, "-m", "benchmarks.simulated", address, code, str(ranks)]
        with subprocess.Popen(command, env=os.environ | {"NBDIST_HOME": str(folder)}) as machines:
            try:
                assert not waiting.wait().error, waiting.traceback
                _cells(f"{ranks} simulated ranks", notebook)
            finally:
                machines.kill()
