"""What a share of unchanged files adds to a cell and to a barrier, with two workers."""

import statistics
import time
from pathlib import Path

from benchmarks.figures import at_most, report, timed
from tests.support.notebook import Notebook
from tests.support.workers import init_line, joined

_ROUNDS = 21
_BARRIERS = f"""\
import statistics, timeit
seconds = statistics.median(timeit.repeat(dist.barrier, number=1, repeat={_ROUNDS}))
if rank == 0: print("median", seconds)"""


def measure(folder: Path, files: int = 5000) -> None:
    init, pc = init_line(2, "--device cpu"), {"arguments": ["--procs", "1"]}
    with Notebook(folder / "laptop") as notebook, joined(notebook, init, folder, pc, pc):
        for number in range(files):
            file = notebook.folder / "data" / str(number % 50) / f"{number}.txt"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(str(number))
        without = _costs(notebook)
        first = timed(lambda: notebook.run("%dist_share data", timeout=600))
        report(f"sharing {files:,} small files", {"nbdist": first}, "s")
        for what, seconds in _costs(notebook).items():
            verdict = at_most(15, 1000 * (seconds - without[what]), " ms more")
            report(what, {"with no share": without[what], "with it": seconds}, "ms", verdict)


def _costs(notebook: Notebook) -> dict[str, float]:
    def cell() -> float:
        time.sleep(0.05)  # People do not run cells back to back.
        return timed(lambda: notebook.on_ranks("pass"))

    barrier = float(notebook.on_ranks(_BARRIERS).text.partition("median")[2].split()[0])
    return {"a cell": statistics.median(cell() for _ in range(_ROUNDS)), "a barrier": barrier}
