"""`%dist_map` on two hosts of speeds 1 and 1/3, at 200 Mbit/s. Needs root on Linux.

An item sleeps for its time, as a process does that waits for its card. A host's own speed is
measured, in a plain loop.
"""

from functools import partial
from pathlib import Path

from benchmarks.collectives import seconds_in
from benchmarks.figures import at_least, report, timed
from benchmarks.link import cluster_on
from tests.support.namespaces import network

SLOWNESS = (1, 3)
CASES = {"a sweep": (16, 1.0), "batch inference": (1600, 0.005)}  # Items, and seconds for each.
WORK = f"""
import time
def work(seconds):
    time.sleep(seconds * {SLOWNESS}[rank])
    return torch.zeros(10)
"""
OWN_PACE = """
import timeit
repeats = round(1 / {0})
print("seconds", timeit.timeit(lambda: work({0}), number=repeats) / repeats)
"""


def measure(folder: Path) -> None:
    with network(3) as (laptop, *pcs):
        for pc in pcs:
            pc.shape(200)
        with cluster_on(folder, laptop, pcs, flags="--device cpu") as notebook:
            notebook.on_ranks(WORK)
            notebook.run("%dist_map work [0]", 120)  # The notebook imports torch.
            for name, (count, seconds) in CASES.items():
                taken = timed(partial(notebook.run, f"%dist_map work [{seconds}] * {count}", 120))
                alone = (
                    notebook.on_ranks(OWN_PACE.format(seconds), f"--ranks {it}") for it in "01"
                )
                ideal = count / sum(1 / seconds_in(cell.text) for cell in alone)
                figures = {"nbdist": taken, "at their summed speed": ideal}
                what = f"{name}, {count} items of {seconds:g} s"
                report(what, figures, "s", at_least(0.9, ideal / taken))
