"""A %dist_init that is refused or stopped says why, and leaves nothing behind."""

import signal

import psutil
import pytest

from nbdist.group.held_interrupts import held_interrupts
from tests.support.notebook import Notebook
from tests.support.waiting import wait_for
from tests.support.workers import has_ended, init_line, joined

# Each of these steps begins with a Stop, which no timing from outside could aim so well.
STOP_AT = """
import signal
from unittest import mock
from nbdist.cluster import server
from nbdist.cluster import local_agent
from nbdist.cluster import session
def stop_at(owner, name):
    def stopped(*arguments, step=getattr(owner, name)):
        signal.raise_signal(signal.SIGINT)
        return step(*arguments)
    mock.patch.object(owner, name, stopped).start()
"""


def test_a_deferred_stop_comes_at_the_end_of_its_block():
    steps = []

    with pytest.raises(KeyboardInterrupt), held_interrupts:
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")

    assert steps == ["finished"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_two_ways_to_choose_local_gpus_are_refused(local):
    error = local.fail("%dist_init -g 0 --env CUDA_VISIBLE_DEVICES=1", "NbdistError")

    assert "CUDA_VISIBLE_DEVICES and -g both choose" in error


@pytest.mark.slow
def test_two_ways_to_choose_a_worker_s_gpus_are_refused(notebook, tmp_path):
    init = init_line(1, "--env CUDA_VISIBLE_DEVICES=1")

    with joined(notebook, init, tmp_path, {"arguments": ["--gpus", "0"]}) as (_, cell):
        assert "rank 0 (" in cell.traceback and "the worker's --gpus both" in cell.traceback


@pytest.mark.slow
def test_stop_again_and_again_leaves_no_file_process_or_port(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    init = init_line(1, "-n 1 --device cpu")
    with Notebook(tmp_path / "laptop", env={"TMPDIR": str(temporary)}) as notebook:
        kernel = psutil.Process(notebook.process.pid)
        ports = kernel.net_connections()

        def check_stopped(cell):
            assert cell.traceback == "KeyboardInterrupt: stopped waiting for the ranks."
            assert not list(temporary.glob("nbdist*")) and not kernel.children()
            assert kernel.net_connections() == ports

        notebook.run(
            f"{STOP_AT}stop_at(local_agent.LocalAgent, 'end'); stop_at(server.Server, 'close')"
        )
        cell = notebook.begin("%dist_init -n 2 --device cpu")
        wait_for(lambda: list(temporary.rglob("nbdist-crash-*")), "a rank to be starting")
        started = kernel.children(recursive=True)
        check_stopped(cell.stop())
        wait_for(lambda: all(has_ended(it.pid) for it in started), "the processes to end")

        notebook.run("stop_at(server.Server, 'start')")
        check_stopped(notebook.begin(init).wait())
