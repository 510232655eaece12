"""A Windows worker under Wine, on a host of its own, which is given only the code."""

from contextlib import ExitStack

import pytest

from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.waiting import WINE_SECONDS
from tests.support.windows import windows_python_apart
from tests.support.workers import JOIN_LINE, Worker

pytestmark = pytest.mark.slow

WAITS = {
    "an event": "threading.Event().wait()",
    "a thread pool": "ThreadPoolExecutor().submit(time.sleep, 600).result()",
}


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    python = windows_python_apart(folder / "wine")
    with ExitStack() as stack:
        laptop, pc = stack.enter_context(network(2))
        notebook = stack.enter_context(Notebook(folder / "laptop", host=laptop))
        notebook.patience = WINE_SECONDS
        waiting = notebook.begin("%dist_init --remote 1 --device cpu")
        code = waiting.wait_for_text(JOIN_LINE)[2]
        worker = stack.enter_context(Worker(folder / "pc", "--code", code, host=pc, python=python))
        worker.wait_for_text("Paired|Traceback")
        assert "Traceback" not in worker.output, worker.output
        assert "Windows" in waiting.wait().text, waiting.traceback
        notebook.on_ranks(
            "import threading, time\nfrom concurrent.futures import ThreadPoolExecutor\nkept = 1"
        )
        notebook.laptop = laptop
        yield notebook


def test_it_follows_the_laptop_to_a_new_address(windows):
    cell = windows.begin("%%distributed\nprint('in'); time.sleep(1); kept")
    cell.wait_for_text("in")

    windows.laptop.change_address()

    assert cell.wait().lines[-1] == "[rank 0] 1"


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_stop_ends_a_wait_for(windows, wait):
    cell = windows.begin(f"%%distributed\nthreading.Timer(0.2, print, ['in']).start(); {wait}")
    cell.wait_for_text(r"\] in")

    cell.stop()

    assert "stopped" in cell.settle()
    assert windows.on_ranks("kept").text == "[rank 0] 1"
