"""%dist_store and %dist_etcd in a real kernel."""

import socket

import pytest
from jupyter_client.manager import run_kernel

from nbdist.machine.addresses import free_port


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, code):
        """The cell's text, error included."""
        shown = []
        self.client.execute_interactive(
            code, stop_on_error=False, timeout=120, output_hook=lambda it: shown.append(text_of(it))
        )
        return "".join(shown)

    def next_update(self):
        while (message := self.client.get_iopub_msg(timeout=60))["msg_type"] == "status":
            pass
        assert message["msg_type"] == "update_display_data"
        return text_of(message)


def text_of(message):
    content = message["content"]
    if "traceback" in content:
        return "\n".join(content["traceback"])
    return content.get("text") or content.get("data", {}).get("text/plain", "")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBDIST_HOME", str(tmp_path_factory.mktemp("home")))
        with run_kernel() as client:
            notebook = Notebook(client)
            notebook.run("%load_ext nbdist")
            yield notebook


def test_the_store_returns_at_once_and_goes_on_listing_who_connects(notebook, port):
    shown = notebook.run(f"%dist_store --address localhost --port {port}")
    assert f'dist.TCPStore("127.0.0.1", {port}, world_size' in shown
    assert "Nobody has connected yet." in shown

    with socket.create_connection(("127.0.0.1", port)):
        assert "127.0.0.1 connected to run 1" in notebook.next_update()
        assert "127.0.0.1 connected to run 1" in notebook.run("%dist_store")
        assert "`%dist_store --stop` first" in notebook.run(f"%dist_store --port {port - 1}")
        assert "The store is stopped." in notebook.run("%dist_store --stop")

    assert "was not running" in notebook.run("%dist_store --stop")


def test_etcd_shows_a_line_for_each_pc_until_it_is_stopped(notebook, etcd_installed):
    port = free_port("127.0.0.1")

    shown = notebook.run(f"%dist_etcd --address 127.0.0.1 --port {port} --nnodes 3")

    for node in range(3):
        assert (
            f"torchrun --nnodes=3 --node_rank={node} --nproc_per_node=1 --rdzv_backend=etcd "
            f"--rdzv_endpoint=127.0.0.1:{port} "
        ) in shown
    assert "%dist_run does the same job" in shown
    assert f"listening on 127.0.0.1:{port}" in notebook.run("%dist_etcd")
    assert "etcd is stopped." in notebook.run("%dist_etcd --stop")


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
    shown = notebook.run(line)

    assert complaint in shown
    assert "\n" not in shown
