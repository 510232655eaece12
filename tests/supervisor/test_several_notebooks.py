"""Two notebooks on a laptop, and one PC with one simulated card. One story, in order."""

import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from tests.support import simulated_cuda
from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, SUM, Worker, has_ended

pytestmark = pytest.mark.slow

INIT = "%dist_init --remote 1"
TOO_MANY = "%dist_init --remote 9"  # So that no rank starts.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with ExitStack() as stack:
        laptop, pc = stack.enter_context(network(2))
        pc.block_incoming()

        def open_notebook(name):
            env = {"NBDIST_HOME": str(folder / "keys"), "JPY_SESSION_NAME": f"{name}.ipynb"}
            return stack.enter_context(Notebook(folder / name, host=laptop, env=env))

        first, second = open_notebook("first"), open_notebook("second")
        waiting = first.begin(INIT)
        address, code = waiting.wait_for_text(JOIN_LINE).groups()
        card = simulated_cuda.environment(1)
        worker = Worker(folder / "pc", address, "--code", code, host=pc, env=card)
        stack.enter_context(worker)
        assert waiting.wait().error is None, waiting.traceback
        yield SimpleNamespace(first=first, second=second, worker=worker, laptop=laptop, pc=pc)


def rank_pid(notebook):
    return int(notebook.on_ranks("import os; os.getpid()").text.split()[-1])


def wait_for_status(notebook, pattern):
    return notebook.pump_until(
        lambda: re.search(pattern, notebook.run("%dist_status").text), pattern
    )


def test_a_second_notebook_gets_ranks_of_its_own_with_no_flag_and_no_code(home):
    assert "shared" not in home.first.run("%dist_status").text
    home.first.on_ranks("mine = 'first'")

    home.second.run(INIT)

    assert home.second.on_ranks("print('mine' in dir()); mine = 'second'").text == "[rank 0] False"
    assert home.second.on_ranks(SUM).text == "[rank 0] 1"
    for notebook in (home.first, home.second):
        wait_for_status(notebook, r"The card of rank 0 \(host1\) is shared with another notebook")


def test_naming_the_port_that_was_chosen_keeps_the_cluster(home):
    assert "already running" in home.second.run(f"{INIT} --port 12380").text
    assert "other settings" in home.second.fail(f"{INIT} --port 12356", "NbdistError")


def test_two_projects_cannot_share_one_folder_of_the_pc(home):
    for notebook in (home.first, home.second):
        (notebook.folder / "runs").mkdir()
        (notebook.folder / "runs" / notebook.folder.name).touch()
    home.first.run("%dist_share runs")
    home.first.run("%dist_status")

    assert "--as" in home.second.fail("%dist_share runs", "NbdistError")

    home.second.run("%dist_share runs --as more")
    assert [it.name for it in (home.worker.folder / "runs").iterdir()] == ["first"]
    assert (home.worker.folder / "more/second").exists()


def test_an_upload_never_replaces_a_file_that_another_project_is_using(home):
    first, second, arrived = home.first, home.second, home.worker.folder / "rows.csv"
    for notebook in (first, second):
        (notebook.folder / "rows.csv").write_text(notebook.folder.name)
    first.run("%dist_upload rows.csv")

    for line in ("%dist_upload rows.csv", "%dist_upload rows.csv --as runs/first"):
        assert re.search(r"\(first.ipynb\) uses its own .*--as", second.fail(line, "NbdistError"))

    assert arrived.read_text() == "first"
    second.run("%dist_upload rows.csv --as others.csv")
    (first.folder / "rows.csv").write_text("the same project's edit")
    second.run(f"%dist_upload {first.folder / 'rows.csv'} --as rows.csv")
    assert arrived.read_text() == "the same project's edit"


def test_each_comes_back_to_its_own_ranks_and_checkpoints_whichever_is_first(home):
    for notebook in (home.first, home.second):
        (notebook.folder / "held.pt").mkdir()  # So that it has to wait on the PC.
        notebook.on_ranks("import nbdist; nbdist.save(mine, 'held.pt')")
        notebook.restart()
        (notebook.folder / "held.pt").rmdir()

    for notebook in (home.second, home.first):
        assert "Re-attached to rank 0" in notebook.run(INIT).text
        assert notebook.on_ranks("print(mine)").text == f"[rank 0] {notebook.folder.name}"
        wait_for((notebook.folder / "held.pt").exists, "the checkpoint")
        assert torch.load(notebook.folder / "held.pt") == notebook.folder.name


def test_the_ranks_of_a_notebook_that_is_gone_are_seen_and_ended_from_another(home):
    pid, end = rank_pid(home.first), "%dist_shutdown --abandoned 12356"
    assert "No notebook that is gone" in home.second.fail(end, "NbdistError")
    home.first.on_ranks("import time; time.sleep(600)", "--background")

    home.first.restart()

    wait_for_status(home.second, rf"host1 keeps 1 rank .*first.ipynb.*running a cell.*`{end}`")
    assert not has_ended(pid)
    assert "Ended the abandoned ranks on host1" in home.second.run(end).text
    assert has_ended(pid)
    assert not re.search("shared|gone", home.second.run("%dist_status").text)
    assert home.second.on_ranks("print(mine)").text == "[rank 0] second"
    assert "Uploaded rows.csv" in home.second.run("%dist_upload rows.csv").text


def test_an_agent_that_crashes_is_started_again(home):
    pid = rank_pid(home.second)

    home.worker.agents[-1].kill()

    wait_for(lambda: has_ended(pid), "its rank to end")
    home.worker.wait_for_text(r"(?s)An agent died with exit status -9.*Running rank 0")
    assert home.second.on_ranks(SUM).lines[-1] == "[rank 0] 1"


def test_an_idle_worker_has_no_agent_and_so_nothing_on_its_card(home):
    home.second.run("%dist_shutdown")

    wait_for(lambda: not home.worker.agents, "the agents to end")
    assert home.worker.process.poll() is None


def test_a_worker_finds_every_notebook_by_mdns_but_a_named_port_stays_exact(home):
    home.worker.kill()
    named = home.first.begin(f"{TOO_MANY} --port 23456")
    address = named.wait_for_text(JOIN_LINE)[1]
    chosen = home.second.begin(TOO_MANY)
    chosen.wait_for_text(f"{home.laptop.address}:12356")

    with Worker(home.worker.folder, address, host=home.pc) as exact:
        named.wait_for_text("1 of 9")
        with Worker(home.worker.folder, host=home.pc):
            named.wait_for_text("2 of 9")
            chosen.wait_for_text("1 of 9")
            assert len(exact.agents) == 1
