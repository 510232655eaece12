"""%dist_store and %dist_etcd in a real kernel."""

import socket

import psutil
import pytest

from tests.support.notebook import Notebook
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("meeting")) as opened:
        yield opened


def test_the_store_returns_at_once_and_goes_on_listing_who_connects(notebook, port):
    cell = notebook.run(f"%dist_store --address localhost --port {port}")
    assert f'dist.TCPStore("127.0.0.1", {port}, world_size' in cell.text
    assert "Nobody has connected yet." in cell.text

    with socket.create_connection(("127.0.0.1", port)):
        cell.wait_for_text("127.0.0.1 connected to run 1")
        assert "127.0.0.1 connected to run 1" in notebook.run("%dist_store").text
        refusal = notebook.fail(f"%dist_store --port {port - 1}", "NbdistError")
        assert "`%dist_store --stop` first" in refusal
        assert "The store is stopped." in notebook.run("%dist_store --stop").text

    assert "was not running" in notebook.run("%dist_store --stop").text


def test_etcd_shows_a_line_for_each_pc_until_it_is_stopped(notebook, etcd_installed, port):
    shown = notebook.run(f"%dist_etcd --address 127.0.0.1 --port {port} --nnodes 3").text

    for node in range(3):
        assert (
            f"torchrun --nnodes=3 --node_rank={node} --nproc_per_node=1 --rdzv_backend=etcd "
            f"--rdzv_endpoint=127.0.0.1:{port} "
        ) in shown
    assert "%dist_run does the same job" in shown
    assert f"listening on 127.0.0.1:{port}" in notebook.run("%dist_etcd").text
    assert "etcd is stopped." in notebook.run("%dist_etcd --stop").text


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%dist_store --port many", "is not a port"),
        ("%dist_store --address my-mac.local", "choose from"),
        ("%dist_etcd --nnodes 0", "--nnodes must be from 1"),
        ("%dist_etcd --frobnicate", "`%dist_etcd?` shows what it takes"),
    ],
)
def test_a_mistake_gets_one_sentence(notebook, line, complaint):
    shown = notebook.fail(line, "NbdistError")

    assert complaint in shown
    assert "\n" not in shown


def test_an_etcd_that_died_is_started_again(notebook, etcd_installed, port):
    line = f"%dist_etcd --address 127.0.0.1 --port {port}"
    notebook.run(line)
    children = psutil.Process(notebook.process.pid).children(recursive=True)
    [etcd] = [child for child in children if "--enable-v2" in child.cmdline()]
    etcd.kill()

    wait_for(lambda: "started afresh" in notebook.run(line).text, "the death to be noticed")

    socket.create_connection(("127.0.0.1", port)).close()
    assert "etcd is stopped." in notebook.run("%dist_etcd --stop").text
