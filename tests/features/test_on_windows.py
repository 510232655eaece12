import pytest

from tests.support.frontend import widgets_in
from tests.support.loaders import BATCHES, load_from_a_script, load_from_cells
from tests.support.notebook import Notebook
from tests.support.windows import windows_python
from tests.support.workers import init_line, joined

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """A notebook whose one rank is on Windows."""
    folder, pc = tmp_path_factory.mktemp("windows"), {"python": windows_python()}
    init = init_line(1, "--device cpu")
    with Notebook(folder / "laptop") as opened, joined(opened, init, folder, pc) as (_, started):
        assert "Windows" in started.text
        yield opened


@pytest.mark.parametrize("load", [load_from_cells, load_from_a_script])
def test_loader_workers_start_the_default_way(windows, load):
    assert load(windows, context=None) == f"[rank 0] {BATCHES}"


@pytest.mark.parametrize("flag", ["--solo", "--together"])
def test_a_cell_can_have_a_world_of_one(windows, flag):
    assert windows.on_ranks("dist.barrier(); dist.get_world_size()", flag).text == "[rank 0] 1"


def test_the_debugger_opens_on_a_failed_cell(windows):
    windows.fail("%%distributed\n(lambda by: 1 / by)(0)")
    windows.answers += "p by + 42", "q"

    assert "[rank 0] 42" in windows.run("%debug").lines


def test_stop_ends_a_widgets_sleeping_callback(windows):
    made = windows.on_ranks(
        "import time, ipywidgets\nbutton = ipywidgets.Button()\n"
        "button.on_click(lambda _: (print('in'), time.sleep(600)))\nbutton"
    )
    widgets_in(windows, made)[0].click()
    made.wait_for_text(r"\] in")
    cell = windows.begin("%%distributed\npass")
    cell.wait_for_text("Waiting for a widget's callback")

    cell.stop()

    assert "stopped" in cell.settle()
    assert windows.on_ranks("rank").text == "[rank 0] 0"


def test_a_folder_is_shared_with_windows(windows):
    runs = windows.folder / "runs"
    (runs / "old").mkdir(parents=True)
    (runs / "old" / "née.txt").write_text("1")
    (runs / "tools.py").write_text("answer = 1")
    windows.run("%dist_share runs")
    windows.on_ranks(
        "import os; from runs import tools\nos.rename('runs/old', 'runs/new')\n"
        "log = open('runs/log', 'w'); print(1, end='', file=log, flush=True)"
    )
    (runs / "tools.py").write_text("answer = 2")

    windows.on_ranks("print(tools.answer, end='', file=log, flush=True); dist.barrier()")

    assert (runs / "log").read_text() == "12"
    assert (runs / "new" / "née.txt").read_text() == "1"
    assert not (runs / "old").exists()
    windows.run("%dist_share --stop")


def test_a_map_runs_in_the_background_and_is_finished_after_an_error(windows):
    windows.on_ranks("def inverses(xs): return [1 / x for x in xs]")
    windows.run("%dist_map inverses [1, 2, 0, 4] --batch 2 --background")
    assert "Kept: 2 results" in windows.fail("%dist_wait")
    windows.run("%dist_map str [1, 2, 0, 4] --rest")
    assert windows.run("print(results)").text == "[1.0, 0.5, '0', '4']"
