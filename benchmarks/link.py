"""Collectives between hosts on shaped links. Needs root on Linux."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.collectives import DDP_STEP, TORCHRUN, seconds_in, time_all_reduce, time_ddp
from benchmarks.figures import at_least, at_most, in_turns, report
from tests.support.namespaces import Host, network
from tests.support.notebook import Notebook
from tests.support.workers import free_ports, joined


@contextmanager
def cluster_on(
    folder: Path, laptop: Host, pcs: Sequence[Host], procs: int = 1, flags: str = ""
) -> Iterator[Notebook]:
    init = f"%dist_init --remote {len(pcs) * procs} --port {free_ports()} {flags}"
    options = [{"host": pc, "arguments": ["--procs", str(procs)]} for pc in pcs]
    with (
        Notebook(folder / "laptop", host=laptop) as notebook,
        joined(notebook, init, folder, *options) as (*_, started),
    ):
        if started.error:
            raise RuntimeError(started.traceback)
        yield notebook


def _time_torchrun(pcs: Sequence[Host], *arguments: str) -> float:
    flags = "--nnodes=2", f"--master-addr={pcs[0].address}", f"--master-port={free_ports()}"
    nodes = [
        subprocess.Popen(
            pc.command([*TORCHRUN, *flags, f"--node-rank={node}", DDP_STEP, *arguments]),
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, pc in enumerate(pcs)
    ]
    return seconds_in("".join(node.communicate()[0] for node in nodes))


def measure(folder: Path) -> None:
    with (
        network(3) as (laptop, *pcs),
        cluster_on(folder / "gloo", laptop, pcs, flags="--backend gloo") as gloo,
        cluster_on(folder / "zmq", laptop, pcs, flags="--backend zmq") as zmq,
    ):
        for pc in pcs:
            pc.shape(1000)
        both = {"zmq": zmq, "gloo": gloo}
        times = in_turns(
            5, {name: partial(time_all_reduce, it, 2**26, 3) for name, it in both.items()}
        )
        report("all_reduce of 64 MiB", times, "ms", at_least(0.9, times["gloo"] / times["zmq"]))
        cpu = sum(psutil.cpu_times()[:3]) + psutil.cpu_times().softirq
        time_all_reduce(zmq, 2**26, 3)
        spent = sum(psutil.cpu_times()[:3]) + psutil.cpu_times().softirq - cpu
        report("the machine's CPU time for one of those", {"zmq": spent / 4}, "ms")
        for name, hook in (("DDP step", ()), ("DDP step with the float16 hook", ("--float16",))):
            arguments = "--steps", "8", *hook
            contenders = {
                "nbdist": partial(time_ddp, gloo, *arguments),
                "torchrun": partial(_time_torchrun, pcs, *arguments),
            }
            times = in_turns(3, contenders)
            report(name, times, "ms", at_most(1.03, times["nbdist"] / times["torchrun"]))
