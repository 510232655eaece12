"""`%dist_output`, and what else keeps a cell's output from being lost."""

import re

import pytest
from msgspec import msgpack

from nbdist.output.snapshot import Snapshot, restore_snapshot, take_snapshot
from nbdist.output.transcript import Transcript
from tests.support.frontend import widgets_in
from tests.support.notebook import Notebook
from tests.support.pictures import pictures
from tests.support.workers import init_line, joined

TRAIN = "import nbdist, os, time\nfor n in range(3): nbdist.log(loss=n)\nprint('early')\n"
GATE = "while not os.path.exists({!r}): time.sleep(0.01)\nprint('result')"


def number_of_last(notebook):
    return int(notebook.run("print(len(In) - 2)").text)


def test_the_last_cell_that_showed_anything_is_shown_again(local):
    first = local.on_ranks(f"{TRAIN}rank")
    local.on_ranks("silent = 1")
    local.run("%dist_pull silent")

    again = local.run("%dist_output")

    assert sorted(again.lines) == sorted(first.lines) and pictures(again) == pictures(first)


def test_an_older_cell_is_found_by_its_number_with_each_of_its_lines(local):
    local.run("%distributed print('one')\n%distributed print('two')")
    number = number_of_last(local)
    local.on_ranks("print('newer')")

    assert local.run(f"%dist_output {number}").lines == ["[ranks 0-1] one", "[ranks 0-1] two"]
    assert str(number) in local.fail("%dist_output 99999", "NbdistError")
    assert "not a cell's number" in local.fail("%dist_output last", "NbdistError")


def test_a_failed_cell_comes_back_with_its_error(local):
    local.fail("%distributed print('before'); 1 / 0")

    again = local.begin("%dist_output").wait()

    assert again.text == "[ranks 0-1] before" and "ZeroDivisionError" in again.traceback


def test_a_running_cell_is_followed_to_its_end(local):
    local.on_ranks(TRAIN + GATE.format("followed"), "--background")
    cell = local.begin("%dist_output")
    cell.wait_for_text("early")

    (local.folder / "followed").touch()

    assert "[ranks 0-1] result" in cell.wait().lines
    assert local.run("%dist_wait").text == "Nothing is running."


def test_output_outlasts_a_rank_that_exits_and_the_cluster_itself(notebook):
    notebook.run("%dist_init -n 1 --device cpu")
    first = notebook.on_ranks(TRAIN)
    number = number_of_last(notebook)
    died = notebook.begin("%%distributed\nfor n in range(60): print(n, 'é')\nos._exit(0)").wait()
    assert died.lines == [f"[rank 0] {n} é" for n in range(60)] and "died" in died.traceback
    notebook.on_ranks(
        "import time; print('so far'); open('began', 'w'); time.sleep(600)", "--background"
    )
    notebook.pump_until((notebook.folder / "began").exists, "the cell to begin")
    notebook.run("%dist_status --stacks")

    for line in ("%dist_shutdown", "%dist_init -n 1 --device cpu"):
        notebook.run(line)

        unfinished = notebook.run("%dist_output").lines
        assert unfinished[0] == "[rank 0] so far" and "was shut down before" in unfinished[1]
        again = notebook.run(f"%dist_output {number}")
        assert sorted(again.lines) == sorted(first.lines) and pictures(again) == pictures(first)
        again = notebook.begin(f"%dist_output {number + 2}").wait()
        assert (again.lines, again.traceback) == (died.lines, died.traceback)


def test_dist_debug_points_to_the_debugger(local):
    assert "%debug" in local.fail("%dist_debug", "NbdistError")


def test_a_transcript_goes_on_from_its_snapshot():
    original, copy = Transcript(max_lines=10), Transcript(max_lines=10)
    original.write("stdout", "".join(f"{n}\n" for n in range(30)))
    original.write("stderr", "\r10%")
    original.write("stdout", "a\nb\n", [(0, 3)])
    original.display({"text/html": "old"}, {}, "id")

    sent = msgpack.encode(take_snapshot(original))
    restore_snapshot(copy, msgpack.decode(sent, type=Snapshot))
    for transcript in (original, copy):
        transcript.write("stderr", "\r99%\n")
        transcript.update({"text/html": "new"}, {}, "id")

    assert take_snapshot(copy) == take_snapshot(original) and copy.cut == 24


@pytest.mark.slow
def test_output_outlasts_restarts_of_the_notebook_and_of_a_rank(tmp_path):
    init = init_line(1, "--device cpu")
    with Notebook(tmp_path / "laptop") as notebook, joined(notebook, init, tmp_path, {}) as started:
        notebook.on_ranks(f"{TRAIN}print('ended')")
        ended = number_of_last(notebook)
        notebook.begin(f"%%distributed\n{TRAIN}{GATE.format('go')}").wait_for_text("early")

        notebook.restart()
        assert "%dist_output" in notebook.run(init).text
        (started[0].folder / "go").touch()

        assert notebook.run("%dist_wait").lines[-2:] == ["[rank 0] early", "[rank 0] result"]
        for line, last in (("%dist_output", "result"), (f"%dist_output {ended}", "ended")):
            cell = notebook.run(line)
            assert cell.lines[-2:] == ["[rank 0] early", f"[rank 0] {last}"]
            assert "0 -> 2 (3 values" in cell.text and len(pictures(cell)) == 1

        notebook.on_ranks("print('so far'); open('began', 'w'); time.sleep(600)", "--background")
        notebook.pump_until((started[0].folder / "began").exists, "the cell to begin")
        notebook.run("%dist_status --stacks")
        notice = notebook.run("%dist_restart").text

        assert "was cut short, as rank 0 was restarted" in notice and "[rank 0] so far" in notice
        again = notebook.begin(re.search("`(%dist_output .+?)`", notice)[1]).wait()
        assert "[rank 0] so far" in again.lines

        notebook.on_ranks("print('never asked for')")
        notebook.restart()
        notebook.run(init)
        notebook.run("%dist_shutdown")

        assert notebook.run("%dist_output").lines[-1] == "[rank 0] never asked for"


@pytest.mark.slow
def test_a_widget_and_its_cell_follow_a_rank_that_gets_a_new_number(notebook):
    notebook.run("%dist_init -n 2 --device cpu")
    cell = notebook.on_ranks(
        "import ipywidgets as w\n"
        "button = w.Button(); button.on_click(lambda _: print('hi')); button",
        "--ranks 1",
    )
    notebook.run("%dist_remove 0")

    widgets_in(notebook, cell)[0].click()

    cell.wait_for_text(r"\[rank 1\] hi")
    assert "[rank 1] hi" in notebook.run("%dist_output").lines
