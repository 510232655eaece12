"""Real Windows builds of Python and torch under Wine, as workers of a Linux notebook."""

import re
from contextlib import ExitStack

import pytest

from tests.support import resizing, stopping
from tests.support.notebook import Notebook
from tests.support.ops import check_ops
from tests.support.waiting import wait_for
from tests.support.windows import windows_python
from tests.support.workers import JOIN_LINE, Worker, init_line, joined

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    options = [{"python": windows_python(), "arguments": ["--rank", rank]} for rank in "01"]
    init = init_line(2)
    with (
        Notebook(folder / "laptop") as notebook,
        joined(notebook, init, folder, *options) as (*notebook.workers, started),
        ExitStack() as notebook.closing,
    ):
        notebook.init = init
        assert started.error is None, started.traceback
        assert started.text.count("Windows") == 2
        assert "zmq" not in started.text
        yield notebook


@pytest.fixture(scope="module")
def prepared(windows):
    stopping.prepare(windows)
    return windows


def test_the_cells_of_ops_run(windows):
    check_ops(windows)


def test_a_torchrun_script_runs_unchanged(windows, pytestconfig):
    script = pytestconfig.rootpath / "notebooks" / "scripts" / "train_torchrun.py"

    assert "gathered=[0, 1]" in windows.run(f'%dist_run "{script}"').text


def test_native_and_child_output_is_shown_whatever_its_bytes(windows):
    cell = windows.on_ranks(
        "import os, subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'print(\"d\\xe9j\\xe0\")'])\n"
        "os.write(2, b'caf\\xc3\\xa9 \\xff\\n'); print(sys.platform)\n!echo hi",
        "--ranks 0",
    )

    shown = sorted(line.removeprefix("[rank 0] ") for line in cell.lines)
    assert shown == [r"café \xff", "déjà", "hi", "win32"]


@pytest.mark.parametrize("case", stopping.STUCK)
def test_stop_frees_a_cell_and_keeps_the_variables(prepared, case):
    stopping.check_stop(prepared, case)


def test_a_rank_that_raises_releases_the_others(prepared):
    stopping.check_raising_rank(prepared)


@pytest.mark.parametrize("case", stopping.MISMATCHES)
def test_a_mismatch_names_both_sides_and_nobody_dies(prepared, case):
    stopping.check_mismatch(prepared, case)


def test_a_killed_rank_is_named_and_replaced(prepared):
    stopping.check_death(prepared, "os.kill(os.getpid(), 9)", "9")


def test_a_model_trains_on_two_then_three_then_two_ranks_as_rank_0s_pc_leaves(windows):
    windows.on_ranks(resizing.SETUP)
    resizing.train(windows)
    folder, init = windows.folder.parent / "third", windows.init.replace("--remote 2", "--remote 3")
    waiting = windows.begin(init)
    address, code = waiting.wait_for_text(JOIN_LINE).groups()
    third = Worker(folder, address, "--code", code, python=windows_python())
    windows.workers.append(windows.closing.enter_context(third))
    assert waiting.wait().error is None, waiting.traceback
    windows.run(resizing.RESYNC)
    resizing.train(windows)

    windows.run("%dist_remove 0")

    windows.workers.pop(0).wait_for_text("removed this machine's ranks")
    resizing.train(windows)
    resizing.check_against_one_process(windows, sizes=[2, 3, 2])


def test_no_descendant_survives_a_killed_worker(windows):
    """Last, since it ends a worker. Wine's process ids are its own, so rank 0 does the looking."""
    cell = windows.on_ranks(
        "import os, subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])\n"
        "print(os.getpid(), child.pid)",
        "--ranks 1",
    )
    pids = [int(pid) for pid in re.findall(r" ([0-9]+)(?!\])", cell.text)]
    count_alive = f"%distributed --ranks 0 import psutil; sum(map(psutil.pid_exists, {pids}))"
    assert windows.run(count_alive).text == "[rank 0] 2"

    windows.workers[1].kill()

    wait_for(lambda: windows.run(count_alive).text == "[rank 0] 0", "its descendants to end")
