"""Each route for scripts, from the printed lines to the gathered result."""

import re
import signal
import sys
from contextlib import closing

import pytest

from nbdist.open_servers.etcd import Etcd
from nbdist.open_servers.tcp_store import OpenStore
from tests.open_servers.programs import GATHERED, finish, read_until, run_together, started
from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.waiting import wait_for
from tests.support.windows import windows_python

pytestmark = pytest.mark.slow


def torchrun_arguments(printed, addresses):
    """Python's arguments for the lines that %dist_etcd printed, each with its PC's address."""
    lines = re.findall(r"(?m)^  torchrun (.*)", printed)
    return [
        ["-m", "torch.distributed.run", *re.sub(r"PC\d_ADDRESS", address, line).split()]
        for line, address in zip(lines, addresses, strict=True)
    ]


def assert_trained_together(outputs):
    printed = "".join(outputs)
    for rank in (0, 1):
        assert re.search(rf"\[rank {rank}\] world_size=2 device=\w+ hostname=", printed)
        assert f"[rank {rank}] gathered=[0, 1]" in printed
    first, second = re.findall(r"weights=(.*)", printed)
    assert first == second


def test_the_store_route_across_a_network():
    with (
        network(3) as (laptop, *pcs),
        started(laptop.command([sys.executable, "-m", "nbdist", "store"])) as store,
    ):
        greeting = read_until(store, "Ctrl+C")
        assert f"listening on {laptop.address}:12355" in greeting
        assert "open to the LAN" in greeting
        workers = [
            pc.command(["env", f"RANK={rank}", sys.executable, "worker.py", "--interface=eth0"])
            for rank, pc in enumerate(pcs)
        ]

        for _ in range(2):
            outputs = run_together(workers, MASTER_ADDR=laptop.address)
            assert all(GATHERED in printed for printed in outputs)

        store.send_signal(signal.SIGINT)
        visitors = finish(store)
        assert all(f"{pc.address} connected to run 2" in visitors for pc in pcs)


def test_the_etcd_route_across_a_network(etcd_installed, tmp_path):
    with network(3) as (laptop, *pcs), Notebook(tmp_path, host=laptop) as notebook:
        printed = notebook.run("%dist_etcd").text
        assert "open to the LAN" in printed
        lines = torchrun_arguments(printed, [pc.address for pc in pcs])

        outputs = run_together(
            [pc.command([sys.executable, *line]) for pc, line in zip(pcs, lines, strict=True)]
        )

    assert_trained_together(outputs)


def test_the_store_route_with_windows_workers(port):
    worker = [windows_python(), "worker.py", "--address=127.0.0.1", f"--port={port}"]
    with closing(OpenStore("127.0.0.1", port)) as store:
        outputs = run_together([[*worker, "--interface=lo", f"--rank={rank}"] for rank in (0, 1)])

        assert all(GATHERED in printed for printed in outputs)
        wait_for(lambda: "starts run 2" in str(store.recent_lines()), "the run to be over")


def test_the_etcd_route_with_windows_workers(etcd_installed, port):
    python = windows_python()
    with closing(Etcd("127.0.0.1", port)) as server:
        lines = torchrun_arguments(server.describe(), ["127.0.0.1"] * 2)

        outputs = run_together([[python, *line] for line in lines])

    assert_trained_together(outputs)


def test_windows_can_host_the_store(port):
    command = [windows_python(), "-m", "nbdist", "store", "--address=127.0.0.1", f"--port={port}"]
    with started(command) as store:
        read_until(store, "Ctrl+C")

        [printed] = run_together(
            [[sys.executable, "test_connection.py", "127.0.0.1", f"--port={port}"]]
        )

        assert "Upload:" in printed
        read_until(store, "127.0.0.1 left run 1")
