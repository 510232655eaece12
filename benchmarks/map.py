"""`%dist_map` on two hosts of speeds 1 and 1/3, at 200 Mbit/s. Needs root on Linux.

An item sleeps for its time, as a process does that waits for its card. A host's own speed is
measured, in a plain loop. The embedding model really runs, and the slow host then sleeps.
"""

import time
from functools import partial
from pathlib import Path

from benchmarks.collectives import seconds_in
from benchmarks.figures import at_least, at_most, in_turns, report, timed
from benchmarks.link import cluster_on
from tests.support.namespaces import Host, network
from tests.support.notebook import Notebook

SLOWNESS = (1, 3)
CASES = {"a sweep": (16, 1.0), "batch inference": (1600, 0.005)}  # Items, and seconds for each.
WORK = f"""
import time
def work(seconds):
    time.sleep(seconds * {SLOWNESS}[rank])
    return torch.zeros(10)
def stamped(seconds):
    return work(seconds), time.time()
"""
OWN_PACE = """
import timeit
repeats = round(1 / {0})
print("seconds", timeit.timeit(lambda: work({0}), number=repeats) / repeats)
"""

MODEL, TEXTS, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 2000, 32
EMBED = f"""
from sentence_transformers import SentenceTransformer
model = SentenceTransformer({{folder!r}}, device="cpu")
def embed(texts):
    started = time.perf_counter()
    vectors = model.encode(texts, convert_to_tensor=True)
    time.sleep((time.perf_counter() - started) * ({SLOWNESS}[rank] - 1))
    return vectors
embed(["The first call is slow."]);
"""
MAKE_TEXTS = f"""
from pydoc_data.topics import topics
import torch
words = " ".join(topics.values()).split()
texts = [" ".join(words[8 * at : 8 * at + 8]) for at in range({TEXTS})]
"""
BY_HAND = f"""
chunks = [texts[at : at + {BATCH}] for at in range(0, len(texts), {BATCH})]
%dist_map embed chunks --as parts
by_hand = [row for part in parts for row in part]
"""

COUNTS = (10_000, 100_000)
PEAK = "print('bytes', tracemalloc.get_traced_memory()[1]); tracemalloc.stop()"


def measure(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    # The hosts have no internet.
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with network(3) as (laptop, *pcs):
        for pc in pcs:
            pc.shape(200)
        with cluster_on(folder, laptop, pcs, flags="--device cpu") as notebook:
            notebook.patience = 300
            notebook.on_ranks(WORK)
            notebook.run("%dist_map work [0]")  # The notebook imports torch.
            summed_speed(notebook, laptop)
            growth(notebook)
            batches(notebook, model)


def summed_speed(notebook: Notebook, laptop: Host) -> None:
    for name, (count, seconds) in CASES.items():
        alone = (notebook.on_ranks(OWN_PACE.format(seconds), f"--ranks {it}") for it in "01")
        ideal = count / sum(1 / seconds_in(cell.text) for cell in alone)
        items = f"[{seconds}] * {count}"
        for where, taken in (
            ("awake", timed(partial(notebook.run, f"%dist_map work {items}"))),
            ("away", _time_away(notebook, laptop, items, 1.5 * ideal)),
        ):
            figures = {"nbdist": taken, "at their summed speed": ideal}
            what = f"{name}, {count} items of {seconds:g} s, the laptop {where}"
            report(what, figures, "s", at_least(0.9, ideal / taken))


def _time_away(notebook: Notebook, laptop: Host, items: str, absence: float) -> float:
    """From the line's start to the last item's end. The laptop is cut off as the line returns."""
    started = time.time()
    notebook.run(f"%dist_map stamped {items} --background")
    laptop.cut()
    time.sleep(absence)
    laptop.heal()
    notebook.run("%dist_wait")
    return float(notebook.run("print(max(stamp for _, stamp in results))").text) - started


def growth(notebook: Notebook) -> None:
    notebook.on_ranks("def square(x): return x * x")
    lines = {f"{count:,}": f"%dist_map square range({count})" for count in COUNTS}
    seconds = {name: timed(partial(notebook.run, line)) for name, line in lines.items()}
    peaks = {name: _peaks(notebook, line) for name, line in lines.items()}
    for what, unit, figures in (
        ("time", "s", seconds),
        ("the notebook's memory", "MiB", {name: it[0] for name, it in peaks.items()}),
        ("a rank's memory", "MiB", {name: it[1] for name, it in peaks.items()}),
    ):
        few, many = (value / count for value, count in zip(figures.values(), COUNTS, strict=True))
        report(f"{what} by number of items", figures, unit, at_most(1.25, many / few, "x an item"))


def _peaks(notebook: Notebook, line: str) -> list[float]:
    """Of what Python allocates, in MiB: in the notebook, and on rank 0."""
    places = notebook.run, partial(notebook.on_ranks, flags="--ranks 0")
    for run in places:
        run("import tracemalloc; tracemalloc.start()")
    notebook.run(line)
    return [int(run(PEAK).text.split()[-1]) / 2**20 for run in places]


def batches(notebook: Notebook, model: str) -> None:
    notebook.on_ranks(EMBED.format(folder=model))
    notebook.run(MAKE_TEXTS)
    cells = {"--batch": f"%dist_map embed texts --batch {BATCH} --as vectors", "by hand": BY_HAND}
    times = in_turns(
        3, {name: partial(timed, partial(notebook.run, it)) for name, it in cells.items()}
    )
    notebook.run("torch.testing.assert_close(torch.stack(vectors), torch.stack(by_hand))")
    verdict = at_most(1.1, times["--batch"] / times["by hand"])
    report(f"embedding {TEXTS:,} texts in batches of {BATCH}", times, "s", verdict)
