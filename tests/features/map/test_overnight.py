"""Maps on real workers, through restarts of everything."""

import random
from contextlib import ExitStack

import psutil
import pytest

from tests.cluster.test_queue import asleep
from tests.support.waiting import wait_for
from tests.support.workers import Worker, init_line, joined

pytestmark = pytest.mark.slow

COUNT = 100
# An item waits until the test allows it, and leaves a line for each call that returns.
TRIAL = """
import os, time
def trial(x):
    open({allowed!r} + str(x), "w").close()
    while x >= os.path.getsize({allowed!r}):
        time.sleep(0.01)
    with open({calls!r}, "a") as calls:
        calls.write(f"{{x}}\\n")
    return x * x if x % 7 else None
"""


class Night:
    def __init__(self, notebook, folder, stack):
        self.notebook, self._stack = notebook, stack
        self._init = init_line(2, "--device cpu")
        self._allowed, self._calls = folder / "allowed", folder / "calls"
        self._allowed.touch()
        self._calls.touch()
        self._trial = TRIAL.format(allowed=str(self._allowed), calls=str(self._calls))
        options = [{"arguments": ["--procs", "1"]}] * 2
        *self.workers, _ = stack.enter_context(joined(notebook, self._init, folder, *options))
        notebook.run(self._trial)

    def calls(self):
        return sorted(map(int, self._calls.read_text().split()))

    def allow(self, count):
        """Until both ranks have written their results, and wait in their next items."""
        self._allowed.write_bytes(bytes(count))
        begun = [self._allowed.with_name(f"allowed{it}") for it in range(min(count + 2, COUNT))]
        wait_for(lambda: all(it.exists() for it in begun), f"{count} items")

    def on_disks(self):
        homes = (it.folder.with_name(f"{it.folder.name}-home") for it in self.workers)
        return [path for home in homes for path in home.glob("maps/*-*")]

    def restart_notebook(self, and_worker=None):
        self.notebook.kill()
        if and_worker is not None:
            self.restart_worker(and_worker)
        self.notebook.start()
        self.notebook.run(self._trial)
        return self.notebook.run(self._init).text

    def restart_worker(self, number):
        old = self.workers[number]
        processes = psutil.Process(old.process.pid).children(recursive=True)
        old.kill()
        psutil.wait_procs(processes, 10)
        address = f"127.0.0.1:{self._init.split('--port ')[1].split()[0]}"
        self.workers[number] = self._stack.enter_context(
            Worker(old.folder, address, "--procs", "1")
        )


def test_every_result_comes_once_and_in_order_after_a_night_of_mishaps(notebook, tmp_path):
    line = f"%dist_map trial range({COUNT}) --as squares"
    expected = [x * x if x % 7 else None for x in range(COUNT)]
    with ExitStack() as stack:
        night = Night(notebook, tmp_path, stack)
        allowed = 0

        def go_on():
            nonlocal allowed
            night.allow(allowed := allowed + 2 * chance.randint(2, 4))

        def sleep():
            cell, laptop = begin(), psutil.Process(notebook.process.pid)
            laptop.suspend()
            try:
                go_on()
            finally:
                laptop.resume()
            cell.wait_for_text(f"{allowed}% of")
            assert "To finish the rest" in cell.stop().settle()

        def restart():
            begin()
            assert "A map into `squares` was under way" in night.restart_notebook()
            go_on()
            notebook.begin("%dist_interrupt").settle()
            assert f"{line} --rest" in notebook.run("%dist_wait").text

        def restart_both():
            notebook.run(f"{line} --rest --background")
            notebook.process.kill()
            go_on()
            night.restart_notebook(and_worker=chance.randrange(2))
            notebook.begin("%dist_interrupt").settle()
            notebook.begin("%dist_wait").wait()

        def shut_down():
            notebook.run(f"{line} --rest --background")
            go_on()
            assert "`squares` are kept on disk" in notebook.run("%dist_shutdown").text
            night.restart_notebook()
            assert "To finish the rest" in notebook.fail("%dist_wait", "NbdistError")

        def begin(flag="--rest"):
            cell = notebook.begin(f"{line} {flag}")
            go_on()
            return cell

        chance, mishaps = random.Random(0), [sleep, restart, restart_both, shut_down]
        chance.shuffle(mishaps)
        begin("").stop().settle()
        for mishap in mishaps:
            mishap()
            kept = expected[:allowed] + [None] * (COUNT - allowed)
            assert notebook.run("print(squares)").text == str(kept), mishap.__name__
        cell = notebook.begin(f"{line} --rest")
        night.allow(COUNT)
        assert cell.wait().error is None, cell.traceback
        assert night.calls() == list(range(COUNT))
        assert notebook.run("print(squares)").text == str(expected)
        wait_for(lambda: not night.on_disks(), "the PCs to remove the finished map")


# Rank 1's hundredth item is deadly, on any rank. It first lets rank 0 hear of its hand.
DEADLY = """
import os, pathlib, time
folder, calls = pathlib.Path({folder!r}), []
def gate(name):
    while not (folder / name).exists(): time.sleep(0.01)
def trial(x):
    gate("go" if rank else "begun")
    calls.append(x)
    if len(calls) == 100 and rank:
        (folder / f"deadly-{{x}}").touch(); (folder / "begun").touch(); gate("heard")
    elif len(calls) == 100:
        (folder / "heard").touch()
    if (folder / f"deadly-{{x}}").exists(): os._exit(3)
    return x
def fatal(x):
    if rank:
        (folder / "holding").touch(); gate("die"); os._exit(3)
    gate("die")
def mark(x):
    (folder / f"mark-{{x}}").touch()
    return rank
"""


def test_the_other_pc_finishes_a_dead_ranks_items_and_the_maps_behind(notebook, tmp_path):
    init, options = init_line(2, "--device cpu"), [{"arguments": ["--rank", it]} for it in "01"]
    flags = "--keep-going --background"
    with joined(notebook, init, tmp_path, *options) as (_, second_pc, _):
        notebook.on_ranks(DEADLY.format(folder=str(tmp_path)))
        notebook.run(f"%dist_map trial range(1000) --as tried {flags}")
        notebook.kill()
        (tmp_path / "go").touch()
        second_pc.wait_for_text("Rank 1 died")
        notebook.start()
        notebook.run(init)

        error = notebook.fail("%dist_wait")

        (deadly,) = (int(it.name.removeprefix("deadly-")) for it in tmp_path.glob("deadly-*"))
        assert f"The item at index {deadly} was running when its rank ended" in error
        expected = [None if it == deadly else it for it in range(1000)]
        assert notebook.run("print(tried)").text == str(expected)
        assert notebook.on_ranks("len(calls)", "--ranks 0").text == "[rank 0] 900"

        notebook.on_ranks(DEADLY.format(folder=str(tmp_path)))
        notebook.run(f"%dist_map fatal range(2) --as cut {flags}")
        notebook.run(f"%dist_map mark range(3) --as second {flags}")
        notebook.run(f"%dist_map mark range(3, 6) --as third {flags}")
        notebook.on_ranks("print('needs both')", "--background")
        wait_for((tmp_path / "holding").exists, "rank 1's item")
        with asleep(notebook):
            (tmp_path / "die").touch()
            wait_for(lambda: len(list(tmp_path.glob("mark-*"))) == 6, "the queued maps")

        first = notebook.begin("%dist_wait").wait()
        rest = notebook.run("%dist_wait").text

        assert "Kept: 1 result" in first.traceback
        assert "Dropped cell " in first.text and "print('needs both')" in first.text
        assert "The others took over from rank 1" in rest
        assert notebook.run("print(second + third)").text == str([0] * 6)
