"""What a rank starts: its scripts' modules, its tasks and its processes."""

import os
import subprocess
import sys

import pytest

from tests.support.waiting import wait_for
from tests.support.workers import has_ended

posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no fork, nohup or such limit")


def test_each_script_imports_the_modules_beside_it(local):
    (local.folder / "job_settings.py").write_text("name = 'cells'")
    for name in ("one", "two"):
        (local.folder / name / "parts").mkdir(parents=True)
        (local.folder / name / "job_settings.py").write_text(f"name = {name!r}")
        (local.folder / name / "parts" / "inner.py").write_text("from job_settings import name")
        (local.folder / name / "job.py").write_text("from parts.inner import name; print(name)")
    in_cell = "import job_settings; print(job_settings.name)"

    assert local.run("%dist_run one/job.py").text == "[ranks 0-1] one"
    assert local.on_ranks(in_cell).text == "[ranks 0-1] cells"
    local.on_ranks("job_settings.name = 'kept'")
    assert local.run("%dist_run two/job.py").text == "[ranks 0-1] two"
    assert local.on_ranks(in_cell).text == "[ranks 0-1] kept"


def test_stop_ends_gathered_tasks_that_never_await(local):
    cell = local.begin(
        "%%distributed\nimport asyncio, time\nasync def train():\n    print('in')\n"
        "    while True: time.sleep(0.01)\nawait asyncio.gather(train(), train())"
    )
    cell.wait_for_text(r"\[ranks 0-1\] in")

    assert "stopped" in cell.stop().settle()
    assert local.on_ranks("len(asyncio.all_tasks())").text == "[ranks 0-1] 2"


# Stop spares the children of a cell that is not waiting for them yet.
REPORT = """
import sys, threading, traceback
def report(children):
    def when_waiting(cell=threading.get_ident()):
        stack = lambda: traceback.walk_stack(sys._current_frames()[cell])
        while not any(at.f_code.co_name in ("join", "get", "result") for at, _ in stack()):
            time.sleep(0.01)
        print("pids", *[it.pid for it in children], ".")
    threading.Thread(target=when_waiting).start()
"""
WAITS = {
    "join": "for it in (started := [context.Process(target=time.sleep, args=[600]) for _ in 'ab']):"
    " it.start()\nreport(started)\nfor it in started: it.join()",
    "queue": "queue = context.Queue(); child = context.Process(target=time.sleep, args=[600])\n"
    "child.start(); report([child]); queue.get()",
    "executor": "with futures.ProcessPoolExecutor(1, context) as pool:\n"
    "    job = pool.submit(time.sleep, 600); report(pool._processes.values()); job.result()",
}


@pytest.mark.parametrize(
    ("method", "wait"),
    [("spawn", "join"), *(pytest.param("fork", wait, marks=posix) for wait in WAITS)],
)
def test_stop_ends_the_children_that_the_cell_waits_for_and_no_others(local, method, wait):
    cell = local.begin(
        "%%distributed --ranks 0\nimport multiprocessing, time\nfrom concurrent import futures\n"
        f"context = multiprocessing.get_context({method!r}); kept = context.Pool(1)\n"
        f"worker = kept.apply(__import__('os').getpid){REPORT}{WAITS[wait]}"
    )
    pids = cell.wait_for_text(r"pids (.+) \.")[1].split()

    cell.stop().settle()

    wait_for(lambda: all(has_ended(int(pid)) for pid in pids), "the children to end")
    same = "print(kept.apply(__import__('os').getpid) == worker); kept.terminate()"
    assert local.on_ranks(same, "--ranks 0").text == "[rank 0] True"


STOPPED_IN_START = """%%distributed --ranks 0
import multiprocessing.util, os, signal, time
from unittest import mock
context = multiprocessing.get_context("spawn")
def spawn_and_wait(*arguments, spawn=multiprocessing.util.spawnv_passfds):
    os.kill(pid := spawn(*arguments), signal.SIGSTOP)
    print("pid", pid, ".")
    time.sleep(600)
with mock.patch("multiprocessing.util.spawnv_passfds", spawn_and_wait):
    context.Process(target=print).start()"""


@posix
def test_stop_ends_a_child_whose_start_it_cuts_short(local):
    local.on_ranks(
        "import multiprocessing; kept = multiprocessing.get_context('spawn').Pool(1)", "--ranks 0"
    )
    worker = local.on_ranks("kept.apply(__import__('os').getpid)", "--ranks 0").text
    cell = local.begin(STOPPED_IN_START)
    pid = int(cell.wait_for_text(r"pid (.+) \.")[1])

    cell.stop().settle()

    wait_for(lambda: has_ended(pid), "the child to end")
    assert local.on_ranks("kept.apply(os.getpid)", "--ranks 0").text == worker
    local.on_ranks("kept.terminate()", "--ranks 0")


@posix
@pytest.mark.parametrize("ending", ["tree.end()", "os.kill(os.getpid(), 9)"])
def test_a_daemon_ends_with_the_tree_that_started_it(ending):
    starter = (
        "import subprocess; "
        "print(subprocess.Popen(['sleep', '60'], start_new_session=True, stdout=-3, stderr=-3).pid)"
    )
    owner = (
        "import os, subprocess, sys; from nbdist.machine.processes import ProcessTree\n"
        f"tree = ProcessTree([sys.executable, '-c', {starter!r}], stdout=subprocess.PIPE)\n"
        f"print(int(tree.process.communicate()[0]), flush=True); {ending}"
    )

    daemon = int(subprocess.run([sys.executable, "-c", owner], stdout=subprocess.PIPE).stdout)

    wait_for(lambda: has_ended(daemon), "the daemon to end")


@posix
@pytest.mark.slow
def test_ranks_have_enough_descriptors_and_leave_no_program_behind(notebook):
    notebook.run(
        "from resource import *; setrlimit(RLIMIT_NOFILE, (256, getrlimit(RLIMIT_NOFILE)[1]))"
    )
    notebook.run("%dist_init -n 1 --device cpu")
    limit = notebook.on_ranks("import resource; resource.getrlimit(resource.RLIMIT_NOFILE)[0]")
    program = notebook.on_ranks("!nohup sleep 60 >/dev/null 2>&1 & echo $!; sleep 0.2")
    pid = int(program.text.split()[-1])
    assert int(limit.text.split()[-1]) > 256
    assert not has_ended(pid)

    notebook.run("%dist_shutdown")

    wait_for(lambda: has_ended(pid), "the program to end")
