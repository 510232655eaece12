"""How much of a shaped link each kind of transfer fills. Needs root on Linux, and vde-wirefilter.

`python -m benchmarks.transfers --help` shows how to measure less.
"""

import argparse
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.figures import at_least, report
from benchmarks.link import cluster_on
from tests.support.namespaces import Host, network
from tests.support.notebook import Notebook

_FLOWING_BYTES = 64 * 1024  # More than a transfer's opening takes.
_TCP_RECEIVER = """
import socket
with socket.create_server(("", 5001)) as server:
    print(flush=True)
    stream, buffer = server.accept()[0], bytearray(2**20)
    while stream.recv_into(buffer): pass
"""
_TCP_SENDER = """
import socket, sys
with socket.create_connection((sys.argv[1], 5001)) as stream:
    stream.sendfile(open(sys.argv[2], "rb"))
"""


def measure(
    folder: Path,
    seconds: float = 5,
    rounds: int = 3,
    rates: Sequence[int] = (100, 1000),
    delays: Sequence[int] = (0, 20),
) -> None:
    for delay in delays:
        with network(2) as (laptop, pc):
            if delay:
                pc.delay(delay / 2)
            with cluster_on(folder / f"delay{delay}", laptop, [pc]) as notebook:
                for megabits in rates:
                    print(f"  {megabits} Mbit/s, with {delay} ms more for a round trip")
                    pc.shape(megabits)
                    size = int(megabits * 1e6 / 8 * seconds)
                    _measure_link(notebook, laptop, pc, size, seconds, rounds)


def _measure_link(
    notebook: Notebook, laptop: Host, pc: Host, size: int, seconds: float, rounds: int
) -> None:
    """The payload's share of the link's raw rate. TCP's headers take 4%."""
    here, there = notebook.folder, notebook.folder.with_name("pc0")
    notebook.run(f"import numpy; data = numpy.arange({size // 8}); data.tofile('data.bin')")
    run = partial(notebook.run, timeout=600)

    def share() -> None:
        (shared := here / f"shared{secrets.token_hex(4)}").mkdir()
        os.link(here / "data.bin", shared / "data.bin")
        run(f"%dist_share {shared.name}\n%dist_share {shared.name} --stop")

    ways: dict[str, Callable[[], object]] = {
        "bare TCP": partial(_stream, laptop, pc, here / "data.bin"),
        "%dist_push": partial(run, "%dist_push data"),
        "%dist_pull": partial(run, "%dist_pull data --as back"),
        "%dist_upload": partial(run, "%dist_upload data.bin"),
        "%dist_share": share,
        "nbdist.save": partial(
            run, "%%distributed\nimport nbdist; nbdist.save(torch.from_numpy(data), 'ckpt.pt')"
        ),
    }
    for name, way in ways.items():
        samples = []
        for _ in range(rounds):
            os.sync()
            samples.append(_timed_on_the_wire(notebook.process.pid, way))
            (there / "data.bin").unlink(missing_ok=True)  # Or an upload would find nothing to send.
            (here / "ckpt.pt").unlink(missing_ok=True)
            for shared in *here.glob("shared*"), *there.glob("shared*"):
                shutil.rmtree(shared)
        whole, flowing = (seconds / statistics.median(it) for it in zip(*samples, strict=True))
        shares = {"whole command": 100 * whole, "from its first data": 100 * flowing}
        report(f"  {name}", shares, "%", at_least(0.9, flowing))


def _timed_on_the_wire(pid: int, work: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and those after data began to cross the link of that process's host."""

    def traffic() -> int:
        fields = Path(f"/proc/{pid}/net/dev").read_text().partition("eth0:")[2].split()
        return int(fields[0]) + int(fields[8])

    def first_data(before: int) -> float:
        while traffic() - before < _FLOWING_BYTES and not ended.done():
            time.sleep(0.005)
        return time.perf_counter()

    ended: Future[float] = Future()
    with ThreadPoolExecutor(1) as pool:
        started, flowing = time.perf_counter(), pool.submit(first_data, traffic())
        try:
            work()
        finally:
            ended.set_result(time.perf_counter())
    return ended.result() - started, ended.result() - flowing.result()


def _stream(laptop: Host, pc: Host, file: Path) -> None:
    command = pc.command([sys.executable, "-c", _TCP_RECEIVER])
    with subprocess.Popen(command, stdout=subprocess.PIPE) as receiver:
        receiver.stdout.readline()
        sender = laptop.command([sys.executable, "-c", _TCP_SENDER, pc.address, file])
        subprocess.run(sender, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help="of each transfer, at the link's rate")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--rates", type=int, nargs="+", help="in Mbit/s")
    parser.add_argument("--delays", type=int, nargs="+", help="in ms, added to a round trip")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), **vars(parser.parse_args()))
