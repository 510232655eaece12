"""Background cells that wait their turn on the machines."""

import re
from contextlib import contextmanager

import psutil
import pytest

from tests.support.shares import Shared
from tests.support.waiting import wait_for
from tests.support.workers import SUM, init_line, joined

MODEL = "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))"
STEP = "model.zero_grad(); model(torch.tensor([rank + 1.0])).backward()"
GRADIENT = f"{STEP}; model.module.weight.grad.item()"
HELPERS = """
import os, pathlib, time
def gate(name):
    while not os.path.exists(f'{folder}/{name}'): time.sleep(0.01)
def mark(name):
    pathlib.Path(f'{folder}/{name}{rank}').touch()
"""


@pytest.fixture
def pcs(remote, tmp_path):
    remote.on_ranks(f"folder = {str(tmp_path)!r}\nran = []{HELPERS}")
    yield remote
    remote.run("%dist_interrupt")


def queue(notebook, code, flags=""):
    """Returns the cell's number."""
    return re.search(r"Cell (\d+) ", notebook.on_ranks(code, f"--background {flags}").text)[1]


@contextmanager
def asleep(notebook):
    laptop = psutil.Process(notebook.process.pid)
    notebook.run("%dist_status")  # Its answers show that the machines have all that was sent.
    laptop.suspend()
    try:
        yield
    finally:
        laptop.resume()


def await_marks(folder, *names):
    wait_for(lambda: all((folder / name).exists() for name in names), f"the marks {names}")


def await_status(notebook, text):
    wait_for(lambda: text in notebook.run("%dist_status").text, f"the status {text!r}")


def shown(cell):
    return [line for line in cell.lines if line.startswith("[")]


def test_cells_run_in_order_while_the_laptop_sleeps(pcs, tmp_path):
    first = queue(pcs, "gate('go'); ran.append(1); os.write(1, b'first\\n'); x = 0", "--ranks 0")
    second = queue(pcs, f"os.write(1, b'second\\n'); ran.append(2)\n{SUM}")
    queue(pcs, "ran.append(3); print('solo', dist.get_world_size())", "--ranks 1 --solo")
    queue(pcs, "print('together', torch.rand(1).item() < 1)", "--together")
    queue(pcs, "dist.barrier(); print(ran); mark('last')")

    status = pcs.run("%dist_status").text
    assert f"running cell {first}" in status and f"waiting to begin cell {second}" in status
    assert f"cell {second} on ranks 0-1: os.write(1, b'second" in status
    assert re.findall(r"cell \d+ on (.*?):", status) == ["ranks 0-1", "rank 1", *["ranks 0-1"] * 2]
    assert "3 more cells queued" in pcs.fail("%distributed ran.append(0)", "NbdistError")
    with asleep(pcs):
        (tmp_path / "go").touch()
        await_marks(tmp_path, "last0", "last1")

    lines = shown(pcs.run("%dist_wait"))
    assert lines[0] == "[rank 0] first"
    assert sorted(lines[1:3]) == ["[ranks 0-1] 3", "[ranks 0-1] second"]
    assert lines[3:] == [
        "[rank 1] solo 1",
        "[ranks 0-1] together True",
        "[rank 0] [1, 2]",
        "[rank 1] [2, 3]",
    ]
    assert pcs.run("%dist_wait").text == "Nothing is running."


def test_an_error_on_one_rank_drops_the_cells_behind_it_on_all(pcs, tmp_path):
    failing = queue(pcs, "gate('half') if rank else (gate('go'), mark('failed'), 1 / 0)")
    behind = queue(pcs, "ran.append(1)", "--ranks 1"), queue(pcs, "ran.append(2)", "--solo")
    (tmp_path / "half").touch()
    await_status(pcs, f"waiting to begin cell {behind[0]}")
    with asleep(pcs):
        (tmp_path / "go").touch()
        await_marks(tmp_path, "failed0")

    cell = pcs.begin("%dist_wait").wait()

    assert "ZeroDivisionError" in cell.traceback
    assert (
        f"Dropped cells {', '.join(behind)} from the queue, as cell {failing} failed" in cell.text
    )
    assert pcs.on_ranks(f"print(ran); {SUM}").lines == ["[ranks 0-1] []", "[ranks 0-1] 3"]
    assert pcs.run("%dist_wait").text == "Nothing is running."


def test_a_cell_on_idle_ranks_begins_at_once_so_the_cell_ahead_may_wait_for_it(pcs, tmp_path):
    queue(pcs, "if rank == 0: gate('client1')")
    await_status(pcs, "idle")

    text = pcs.on_ranks("mark('client')", "--background --ranks 1").text

    assert "runs in the background on rank 1" in text
    pcs.run("%dist_wait")


def test_a_failure_spares_the_queue_of_other_ranks(pcs, tmp_path):
    queue(pcs, "gate('go'); 1 / 0", "--ranks 0")
    spared = queue(pcs, "gate('go')", "--ranks 1"), queue(pcs, "print('spared')", "--ranks 1")
    (tmp_path / "go").touch()

    assert (
        f"Another %dist_wait shows cells {', '.join(spared)}."
        in pcs.begin("%dist_wait").wait().text
    )
    assert shown(pcs.run("%dist_wait")) == ["[rank 1] spared"]


@pytest.mark.parametrize("how", ["%dist_interrupt", "Stop"])
def test_stopping_empties_the_queue_even_if_the_cell_ends_well(pcs, tmp_path, how):
    queue(pcs, "try: print('in'); mark('in'); gate('never')\nexcept KeyboardInterrupt: pass")
    behind = queue(pcs, "ran.append(1)")
    await_marks(tmp_path, "in0", "in1")

    cell = pcs.begin("%dist_wait" if how == "Stop" else how)
    cell.wait_for_text(r"\] in")
    if how == "Stop":
        cell.stop().settle()

    assert f"Dropped cell {behind} from the queue" in cell.wait().text
    assert pcs.on_ranks("ran").text == "[ranks 0-1] []"


def test_a_model_left_in_mid_step_is_repaired_before_anything_else_runs(pcs, tmp_path):
    pcs.on_ranks(MODEL)
    queue(
        pcs,
        "gate('go'); hook = model.module.weight.register_hook(lambda _: 1 / 0)\n"
        f"try: {STEP}\nexcept ZeroDivisionError: hook.remove()",
    )
    queue(pcs, STEP)
    (tmp_path / "go").touch()

    assert "left a model in the middle of a step" in pcs.run("%dist_wait").text
    assert pcs.on_ranks(GRADIENT).text == "[ranks 0-1] 1.5"


def test_cells_and_maps_take_turns_and_a_failed_map_drops_the_rest(pcs, tmp_path):
    queue(pcs, "gate('go')\ndef trial(n): ran.append(n); return 12 // n")
    pcs.run("%dist_map trial [1, 2, 3, 4] --as quotients --background")
    queue(pcs, "n = torch.tensor(len(ran)); dist.all_reduce(n); print(int(n)); mark('counted')")
    pcs.run("%dist_map trial [0] --as undefined --background")
    behind = queue(pcs, "mark('never')")
    assert "ranks 0-1: %dist_map trial" in pcs.run("%dist_status").text
    with asleep(pcs):
        (tmp_path / "go").touch()
        await_marks(tmp_path, "counted0", "counted1")

    cell = pcs.begin("%dist_wait").wait()

    assert "[ranks 0-1] 4" in cell.lines and "ZeroDivisionError" in cell.traceback
    assert f"Dropped cell {behind} " in cell.text and not list(tmp_path.glob("never*"))
    assert pcs.run("quotients").text == "[12, 6, 4, 3]"


def test_a_queued_cell_finds_the_shared_files_of_the_cell_ahead(pcs, tmp_path):
    queue(pcs, "gate('shared'); dist.barrier()")  # It began with no share, and keeps to that.
    name = Shared(pcs).name
    try:
        queue(pcs, f"gate('go'); open('{name}/model', 'w').write('trained'); None", "--ranks 0")
        queue(pcs, f"print(open('{name}/model').read()); mark('read')", "--solo")
        alone = pcs.on_ranks("pass", "--background --ranks 1").text
        with asleep(pcs):
            for gate in "shared", "go":
                (tmp_path / gate).touch()
            await_marks(tmp_path, "read0", "read1")

        assert shown(pcs.run("%dist_wait")) == ["[ranks 0-1] trained"]
        assert "may begin without the shared files that the cell ahead writes on rank 0" in alone
    finally:
        pcs.run("%dist_share --stop")


@pytest.mark.slow
def test_a_flood_while_the_laptop_sleeps_costs_no_cell_its_last_lines(pcs, tmp_path):
    queue(pcs, "gate('go')\nfor _ in range(2000): print('x' * 10_000)\nprint('end')", "--ranks 0")
    queue(pcs, "print('next')", "--ranks 0")
    queue(pcs, "mark('last')", "--ranks 0")
    with asleep(pcs):
        (tmp_path / "go").touch()
        await_marks(tmp_path, "last0")

    assert shown(pcs.run("%dist_wait"))[-2:] == ["[rank 0] end", "[rank 0] next"]


@pytest.mark.slow
def test_the_queue_outlasts_the_notebook_but_not_a_rank(notebook, tmp_path):
    init, options = init_line(2, "--device cpu"), [{"arguments": ["--rank", it]} for it in "01"]
    with joined(notebook, init, tmp_path, *options) as (_, second_pc, _):
        notebook.on_ranks(f"folder = {str(tmp_path)!r}\nran = []{HELPERS}")
        for number in range(6):
            queue(notebook, f"print('early {number}')")
        queue(notebook, "print('before'); mark('in'); gate('go'); print('after')", "--ranks 0")
        waiting = queue(notebook, f"{SUM}; mark('sum')")
        queue(notebook, "gate('die'); print('dying'); os._exit(7)", "--ranks 1")
        doomed = queue(notebook, "ran.append(1)"), queue(notebook, "ran.append(2)", "--ranks 0")
        await_marks(tmp_path, "in0")
        notebook.run("%dist_status")

        notebook.restart()
        assert f"cell {waiting} on ranks 0-1: total = " in notebook.run(init).text
        notebook.kill()
        (tmp_path / "go").touch()
        await_marks(tmp_path, "sum0", "sum1")
        (tmp_path / "die").touch()
        second_pc.wait_for_text("Rank 1 died")
        notebook.start()
        news = notebook.run(init).text
        cell = notebook.begin("%dist_wait").wait()

        assert shown(cell) == [
            *(f"[ranks 0-1] early {number}" for number in range(6)),
            *("[rank 0] before", "[rank 0] after", "[ranks 0-1] 3", "[rank 1] dying"),
        ]
        assert "died with" in cell.traceback
        assert f"Dropped cells {', '.join(doomed)} from the queue, as rank 1" in news + cell.text
        assert notebook.on_ranks("ran", "--ranks 0").text == "[rank 0] []"

        notebook.on_ranks(f"folder = {str(tmp_path)!r}{HELPERS}{MODEL}")
        fault = "hook = model.module.weight.register_hook(lambda _: 1 / 0)"
        queue(notebook, f"gate('fail'); {fault}\ntry: {STEP}\nfinally: hook.remove(); mark('cut')")
        notebook.run("%dist_status")
        notebook.kill()
        (tmp_path / "fail").touch()
        await_marks(tmp_path, "cut0", "cut1")
        notebook.start()
        cell = notebook.begin(f"{init}\n%dist_wait").wait()
        assert "early" not in cell.text and "ZeroDivisionError" in cell.traceback
        assert notebook.on_ranks(GRADIENT).text == "[ranks 0-1] 1.5"

        running = queue(notebook, "gate('never')", "--ranks 0")
        behind = queue(notebook, "ran.append(3)")
        restarted = notebook.run("%dist_restart --ranks 1").text
        assert f"Dropped cell {behind} from the queue, as rank 1 was restarted" in restarted
        behind = queue(notebook, "ran.append(4)")
        assert notebook.run("%dist_shutdown").lines[:2] == [
            f"Cut cell {running} short.",
            f"Dropped cell {behind} from the queue.",
        ]
