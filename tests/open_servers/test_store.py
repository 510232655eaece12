import socket
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from nbdist.errors import NbdistError
from nbdist.machine.addresses import adapters
from nbdist.open_servers.tcp_store import OpenStore
from tests.open_servers.programs import GATHERED, SCRIPTS, finish, read_until, run_together, started
from tests.support.waiting import wait_for

GLOO_KEY = "0//cpu//0/0"


@pytest.fixture
def store(port):
    with closing(OpenStore("127.0.0.1", port)) as store:
        yield store


def connect(store):
    return TCPStore("127.0.0.1", store.port, timeout=timedelta(seconds=30), use_libuv=False)


def wait_for_line(store, text):
    wait_for(lambda: any(text in line for line in store.recent_lines()), repr(text))


def worker(port, rank):
    loopback = next(adapter.name for adapter in adapters() if adapter.address == "127.0.0.1")
    flags = ["--address", "127.0.0.1", "--port", port, "--rank", rank, "--interface", loopback]
    return [sys.executable, "worker.py", *flags]


def test_a_stock_script_may_start_before_the_store_and_works_again_afterwards(port):
    with started(worker(port, 0)) as first, started(worker(port, 1)) as second:
        read_until(first, "Waiting for the store")
        with closing(OpenStore("127.0.0.1", port)) as store:
            assert f"[rank 0] {GATHERED}" in finish(first)
            assert f"[rank 1] {GATHERED}" in finish(second)

            again = run_together([worker(port, 0), worker(port, 1)])

    assert all(GATHERED in printed for printed in again)
    assert "127.0.0.1 left run 2" in store.recent_lines()[-1]


def test_a_rank_stuck_in_the_last_run_does_not_spoil_the_next(store):
    stuck, crashed = connect(store), connect(store)
    crashed.set(GLOO_KEY, "old address")
    stuck.wait([GLOO_KEY])

    del crashed
    wait_for_line(store, "whoever connects next starts run 2")

    assert not connect(store).check([GLOO_KEY])
    assert stuck.get(GLOO_KEY) == b"old address"


def test_a_visitor_who_forms_no_group_leaves_the_run_and_its_own_keys_in_place(store):
    waiting, visitor = connect(store), connect(store)
    waiting.set(GLOO_KEY, "address")
    visitor.set("learning rate", "0.1")

    del visitor
    wait_for_line(store, "127.0.0.1 left run 1")

    assert connect(store).multi_get([GLOO_KEY, "learning rate"]) == [b"address", b"0.1"]


def test_a_large_value_arrives_whole(store):
    value = bytes(range(256)) * 40_000
    writer = connect(store)
    writer.set("large", value)

    assert connect(store).get("large") == value


def test_a_browser_on_the_port_disturbs_nobody(store):
    client = connect(store)
    with socket.create_connection(("127.0.0.1", store.port)) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wait_for_line(store, "left run 1")

    assert client.add("count", 1) == 1


def test_closing_hangs_up_and_frees_the_port(store):
    with socket.create_connection(("127.0.0.1", store.port), 30) as idle:
        wait_for_line(store, "127.0.0.1 connected to run 1")

        store.close()

        assert idle.recv(1) == b""
    with closing(OpenStore("127.0.0.1", store.port)) as again:
        assert connect(again).add("count", 1) == 1


def test_a_port_in_use_is_named_with_the_flag(store):
    with pytest.raises(NbdistError, match=rf"Port {store.port} is in use.*--port"):
        OpenStore("127.0.0.1", store.port)


def check_connection(port):
    # -I -S: with no site-packages, as on a PC where nothing is installed yet.
    script = [sys.executable, "-I", "-S", SCRIPTS / "test_connection.py"]
    return subprocess.run([*script, "127.0.0.1", f"--port={port}"], capture_output=True, text=True)


def test_the_connection_script_measures_and_leaves_no_key(store):
    client = connect(store)
    keys_before = client.num_keys()

    result = check_connection(store.port)

    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == [
        "Reached",
        "Round",
        "Upload:",
    ]
    assert client.num_keys() == keys_before


def test_the_connection_script_explains_a_refusal(port):
    result = check_connection(port)

    assert result.returncode == 1
    assert "refused: the machine is there. Run %dist_store" in result.stderr
