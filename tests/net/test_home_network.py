"""One cluster's life on a LAN of namespaces: no address typed, slow links and new addresses."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, Worker

pytestmark = pytest.mark.slow

INIT = "%dist_init --remote 1 --device cpu"
LOOK = "import json; from nbdist.net.discovery import look; print(json.dumps(look()))"
UNTIL_TOLD = """%%distributed
import os, time
print("in")
while not os.path.exists("{0}"): time.sleep(0.01)
print(kept)
"""


def announcements(host):
    return json.loads(subprocess.check_output(host.command([sys.executable, "-c", LOOK])))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with ExitStack() as stack:
        laptop, pc = stack.enter_context(network(2))
        laptop.set_name("mac")
        pc.block_incoming()
        notebook = stack.enter_context(Notebook(folder / "laptop", host=laptop))
        waiting = notebook.begin(INIT)
        notebook.code = waiting.wait_for_text(JOIN_LINE)[2]
        notebook.announced = wait_for(lambda: announcements(pc), "an announcement")
        worker = stack.enter_context(Worker(folder / "pc", "--code", notebook.code, host=pc))
        assert waiting.wait().error is None, waiting.traceback
        notebook.on_ranks("kept = 'still here'")
        notebook.laptop, notebook.pc, notebook.worker = laptop, pc, worker
        yield notebook


@pytest.fixture
def shape(home):
    yield home.pc.shape
    home.pc.shape(None)


def test_the_notebook_announces_no_secret_and_only_while_it_wants_ranks(home):
    ((host, fingerprint, port, addresses),) = home.announced

    assert (host, port, addresses) == ("mac", 12356, [home.laptop.address])
    assert re.fullmatch("[0-9a-f]{32}", fingerprint)
    wait_for(lambda: not announcements(home.pc), "the announcement to end")


def test_an_upload_whose_one_chunk_takes_longer_than_a_redial_arrives(home, shape):
    data = os.urandom(2**20)
    (home.folder / "data.bin").write_bytes(data)
    shape(1.3)

    cell = home.begin("%dist_upload data.bin")
    cell.wait_for_text(r"Uploading \[-+\] 0%")

    assert cell.wait().error is None, cell.traceback
    assert (home.worker.folder / "data.bin").read_bytes() == data
    assert "out of reach" not in home.worker.output


@pytest.mark.parametrize("magic", ["%dist_push", "%dist_pull"])
def test_a_stopped_transfer_is_not_in_the_way_of_the_next(home, shape, magic):
    values = "large, small = bytes(2**24), bytes(270_000)"
    home.run(values)
    home.on_ranks(values)
    shape(0.5)  # Its first four chunks alone would take over a minute.
    cell = home.begin(f"{magic} large")
    cell.wait_for_text("0% of")

    assert cell.stop().error == "KeyboardInterrupt"

    assert "small (" in home.run(f"{magic} small").text


def test_a_large_script_arrives_and_stop_withdraws_one_that_would_take_a_minute(home, shape):
    (home.folder / "large.py").write_text(f"print(len({'x' * 3_500_000!r}))")
    shape(0.5)
    cell = home.begin("%dist_run large.py")
    home.pump_until(lambda: "The link to host1 is slow" in cell.text, "a note")
    cell.stop()
    assert "stopped" in cell.settle()
    assert "3500000" not in cell.text

    shape(5)
    assert "3500000" in home.run("%dist_run large.py").text


def test_a_cell_waits_for_its_checkpoint_with_progress_but_stop_does_not(home, shape):
    shape(0.5)
    cell = home.begin("%distributed import nbdist; nbdist.save(torch.ones(2**22), 'ckpt.pt')")
    cell.wait_for_text(r"Sending ckpt.pt \[")

    cell.stop()

    assert "stopped" in cell.settle()
    assert home.on_ranks("kept").text == "[rank 0] 'still here'"
    assert not list(home.folder.glob("ckpt.pt"))
    shape(None)
    wait_for((home.folder / "ckpt.pt").exists, "the checkpoint")
    assert torch.load(home.folder / "ckpt.pt").sum() == 2**22


@pytest.mark.parametrize("mover", ["laptop", "pc"])
def test_a_new_address_in_mid_cell_costs_nothing(home, mover):
    cell = home.begin(UNTIL_TOLD.format(mover))
    cell.wait_for_text("in")

    getattr(home, mover).change_address()
    (home.worker.folder / mover).touch()

    assert cell.wait().error is None, cell.traceback
    assert cell.lines[-1] == "[rank 0] still here"
    known = (
        "host = get_ipython().magics_manager.registry['TransferMagics']"
        ".notebook.cluster._server.membership.hosts[0]\nprint(host.address, host.dialled)"
    )
    now = f"{home.pc.address} {home.laptop.address}"
    home.pump_until(lambda: home.run(known).text == now, "the notebook to learn the addresses")


@pytest.fixture(scope="module")
def waiting(home):
    """The next cluster, which wants so many ranks that none starts. Gives its address."""
    home.run("%dist_shutdown")
    home.worker.kill()
    return home.begin("%dist_init --remote 9").wait_for_text(JOIN_LINE)[1]


@pytest.mark.parametrize("arguments", [(), ("mac.local",)], ids=["nothing", "a name"])
def test_a_paired_worker_needs_no_address(home, waiting, arguments):
    with Worker(home.worker.folder, *arguments, host=home.pc) as worker:
        worker.wait_for_text("Joined")


def test_a_wrong_code_is_named_and_the_search_goes_on(home, waiting, tmp_path):
    with Worker(tmp_path / "stranger", "--code", home.code, host=home.pc) as stranger:
        stranger.wait_for_text("notebook on mac .* the code is wrong .* Still looking")


def test_without_multicast_the_worker_asks_for_the_address_which_works(home, waiting):
    home.laptop.block_multicast()

    with Worker(home.worker.folder, host=home.pc) as blind:
        blind.wait_for_text("type the line with the address")
    with Worker(home.worker.folder, waiting, host=home.pc) as worker:
        worker.wait_for_text("Joined")
