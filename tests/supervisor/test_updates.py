"""A worker that runs this checkout follows a notebook whose clone keeps changing. In order."""

import re
import socket
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from nbdist.machine import own_package
from nbdist.net import keys
from nbdist.net.loop import Loop
from nbdist.net.sockets import ServerSocket
from nbdist.protocol.frames import PROTOCOL
from tests.support.notebook import Notebook
from tests.support.packages import write_wheel
from tests.support.releases import LaterRelease, earlier_release
from tests.support.waiting import START_SECONDS, wait_for
from tests.support.workers import JOIN_LINE, Worker, has_ended, init_line

pytestmark = pytest.mark.slow

EDITION = "import nbdist; print(nbdist.EDITION)"
UNTIL_TOLD = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nopen('done', 'w')"


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    release = LaterRelease(folder / "clone", "one")
    release.require("new-need>=1")
    write_wheel(folder, "new_need 1.0", "its-need", "torch", "not-here; python_version < '3'")
    write_wheel(folder, "its_need 1.0")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}
    with ExitStack() as stack:
        notebook = stack.enter_context(Notebook(folder / "laptop", env=release.env))
        notebook.release, notebook.init = release, init_line(1, "--device cpu")
        notebook.files = list(own_package.read_files())
        waiting = notebook.begin(notebook.init)
        notebook.address, code = waiting.wait_for_text(JOIN_LINE).groups()
        worker = Worker(folder / "pc", notebook.address, "--code", code, env=index)
        notebook.worker, notebook.updates = stack.enter_context(worker), folder / "pc-home/updates"
        assert waiting.wait().error is None, waiting.traceback
        notebook.shown = waiting.text
        yield notebook


def test_the_worker_runs_the_notebooks_code_and_what_it_needs_from_a_folder_of_its_own(laptop):
    (folder,) = laptop.updates.iterdir()

    cell = laptop.on_ranks(f"{EDITION}\nimport its_need; print(nbdist.__file__, its_need.__file__)")

    assert cell.lines == [
        "[rank 0] one",
        f"[rank 0] {folder}/nbdist/__init__.py {folder}/its_need/__init__.py",
    ]
    assert not list(folder.glob("torch*"))
    assert "was sent this notebook's nbdist" in laptop.shown
    assert list(own_package.read_files()) == laptop.files


def test_a_running_cell_and_its_variables_put_an_update_off(laptop):
    laptop.pid = int(laptop.on_ranks("import os; os.getpid()").text.split()[-1])
    laptop.on_ranks(UNTIL_TOLD, "--background")
    laptop.run("%dist_status")
    laptop.release.change("nbdist/__init__.py", "'one'", "'second'")

    laptop.restart()
    shown = laptop.run(laptop.init).text

    assert "Re-attached to rank 0" in shown and "is still running" in shown
    assert "keeps an earlier nbdist" in shown


def test_with_a_new_protocol_new_ranks_start_beside_the_old_which_stay_until_ended(laptop):
    laptop.release.change("nbdist/protocol/frames.py", PROTOCOL.decode(), "nbdist/999")

    laptop.restart()
    shown = laptop.run(laptop.init).text

    assert laptop.on_ranks(EDITION).text == "[rank 0] second"
    end = re.search("running a cell.* under the nbdist that it had; `(.*)`", shown)[1]
    (laptop.worker.folder / "go").touch()
    wait_for((laptop.worker.folder / "done").exists, "the old cell to end")
    laptop.run(end)
    assert has_ended(laptop.pid)


def test_a_failed_update_is_explained_and_leaves_the_old_one_working(laptop):
    def start_again(init):
        laptop.restart()
        return laptop.begin(init)

    before, too_many = set(laptop.updates.iterdir()), laptop.init.replace("remote 1", "remote 9")
    laptop.run("%dist_shutdown")
    laptop.release.change("nbdist/mains/agent_main.py", "def main", "import lost\ndef main")
    start_again(too_many).wait_for_text(r"(?s)1 of 9.* cannot run .*No module named 'lost'")
    laptop.release.require("torch>=99")
    start_again(too_many).wait_for_text(r"(?s)1 of 9.* cannot run .*torch is never replaced")
    laptop.release.change("pyproject.toml", "torch>=99", "not-in-the-index")

    shown = start_again(laptop.init).wait().text

    assert "keeps its old one" in shown and "not-in-the-index" in shown
    assert laptop.on_ranks(EDITION).text == "[rank 0] second"
    assert set(laptop.updates.iterdir()) == before


@contextmanager
def open_to_any_machine(address, identity):
    """A notebook's link, with no pairing check of its own. Gives the messages that it gets."""
    heard, (host, port) = [], address.split(":")
    link = host, int(port) + 1, identity, lambda key: True, lambda *it: heard.append(it)
    with closing(Loop()) as loop, closing(ServerSocket(loop, *link)):
        (thread := threading.Thread(target=loop.run)).start()
        try:
            yield heard
        finally:
            loop.stop()
            thread.join()


def test_a_worker_opens_no_link_over_which_an_unpaired_notebook_could_update_or_install(
    laptop, monkeypatch
):
    laptop.run("%dist_shutdown")

    with open_to_any_machine(laptop.address, keys.KeyPair.random()) as heard:
        wait_for(lambda: not laptop.worker.agents, "the running worker to give up on that port")
        with Worker(laptop.worker.folder, laptop.address) as newly_started:
            assert newly_started.exit_status() == 1

    assert heard == [] and "not paired" in newly_started.output
    monkeypatch.setenv("NBDIST_HOME", str(laptop.folder / ".nbdist"))
    with (
        open_to_any_machine(laptop.address, keys.identity()) as heard,
        Worker(laptop.worker.folder, laptop.address),
    ):
        wait_for(lambda: heard, "a request to the paired key", START_SECONDS)


def test_a_notebook_that_is_not_paired_gets_no_ranks_and_sends_no_code(laptop, tmp_path):
    before = set(laptop.updates.iterdir())
    stranger = LaterRelease(tmp_path / "clone", "a stranger's")
    with Notebook(tmp_path / "stranger", env=stranger.env) as notebook:
        waiting = notebook.begin(laptop.init)
        waiting.wait_for_text(JOIN_LINE)

        with Worker(laptop.worker.folder, laptop.address) as newly_started:
            assert newly_started.exit_status() == 1

        assert "not paired" in newly_started.output
        assert "0 of 1" in waiting.stop().text and "was sent" not in waiting.text
        assert "no cluster" in notebook.fail("%dist_install its-need", "NbdistError")
    assert set(laptop.updates.iterdir()) == before


def test_the_notebook_names_a_pc_that_has_0_2_0_for_its_last_git_pull(laptop, tmp_path):
    old = earlier_release(tmp_path / "clone", "9260dc7")
    laptop.worker.kill()
    for folder in (laptop.worker.folder, tmp_path / "never paired"):
        waiting = laptop.begin(laptop.init)
        address, code = waiting.wait_for_text(JOIN_LINE).groups()

        with Worker(folder, address, "--code", code, env=old):
            waiting.wait_for_text(rf"{re.escape(socket.gethostname())} needs one last `git pull`")
        waiting.stop()
