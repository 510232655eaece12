"""What the guard costs, against torch's own group."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.figures import at_most, in_turns, report
from tests.support.notebook import Notebook
from tests.support.workers import free_ports

DDP_STEP = Path(__file__).with_name("ddp_step.py")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
# 64 KiB is the largest that rides inside the check, and 24 MiB is a bucket of DDP's.
_SIZES = sorted({*(4**power for power in range(2, 14)), 2**15, 2**17, 24 * 2**20})
_BYTES_PER_TURN = 96 * 2**20
_TIMING = """
import statistics, time
data, times = torch.zeros({size} // 4), []
for _ in range({repeats} + 1):
    started = time.perf_counter()
    dist.all_reduce(data)
    times.append(time.perf_counter() - started)
if rank == 0: print("seconds", statistics.median(times[1:]))
"""


def seconds_in(output: str) -> float:
    found = re.search(r"seconds (\S+)", output)
    if not found:
        raise RuntimeError(f"No figure in:\n{output}")
    return float(found[1])


def time_all_reduce(notebook: Notebook, size: int, repeats: int) -> float:
    return seconds_in(notebook.on_ranks(_TIMING.format(size=size, repeats=repeats)).text)


def time_ddp(notebook: Notebook, *arguments: str) -> float:
    return seconds_in(notebook.run(f'%dist_run "{DDP_STEP}" {" ".join(arguments)}', 600).text)


def _in_units(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('bytes', 'KiB', 'MiB')[power]}"


def _time_torchrun() -> float:
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_ports()}"
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([*TORCHRUN, *flags, DDP_STEP], env=env, capture_output=True, text=True)
    return seconds_in(done.stdout + done.stderr)


def measure(folder: Path) -> None:
    with Notebook(folder / "guarded") as guarded, Notebook(folder / "plain") as plain:
        notebooks = {"guarded": guarded, "plain": plain}
        guarded.run("%dist_init -n 2 --device cpu --env OMP_NUM_THREADS=1")
        plain.run("%dist_init -n 2 --device cpu --env OMP_NUM_THREADS=1 --plain")
        for size in _SIZES:
            repeats = min(max(_BYTES_PER_TURN // size, 4), 100)
            times = in_turns(
                11,
                {
                    kind: partial(time_all_reduce, it, size, repeats)
                    for kind, it in notebooks.items()
                },
            )
            report(
                f"all_reduce of {_in_units(size)}",
                times,
                "µs",
                at_most(1.1, times["guarded"] / times["plain"]),
            )
        times = in_turns(7, {"nbdist": partial(time_ddp, guarded), "torchrun": _time_torchrun})
        report("DDP step", times, "ms", at_most(1.03, times["nbdist"] / times["torchrun"]))
