import subprocess
import sys
from dataclasses import replace

import pytest

from nbdist.cluster.status import RankStatus
from nbdist.notebook import dashboard_rows
from tests.support.frontend import VIEW, widgets_in

GIB = 2**30
ON_A_CARD = RankStatus(
    1, "pc", "Windows", "2.8.0", "cuda:0", "RTX", "idle", "", GIB, 75, 2 * GIB, 8 * GIB, 0.002
)


def open_dashboard(notebook, flags=""):
    cell = notebook.run(f"%dist_status --live {flags}")
    (box,) = widgets_in(notebook, cell)
    grid, footer = box.children
    return cell, grid.children[2::2], grid.children[3::2], footer


def test_a_row_shows_the_cards_load_and_memory():
    _, row = dashboard_rows.lines([ON_A_CARD])

    assert all(text in row for text in ("cuda:0 RTX", ">75%<", "2 GiB of 8 GiB", "2.0 ms"))


def test_names_and_stacks_stay_text():
    odd = replace(ON_A_CARD, host="<b>", device_name="<b>", doing="<b>", stack="<b>")

    assert "<b>" not in dashboard_rows.lines([odd])[1] + dashboard_rows.footer([odd], "<b>")


def test_the_dashboard_follows_the_ranks_until_a_newer_one_takes_over(local):
    cell, rows, _, footer = open_dashboard(local, "--stacks")
    assert cell.lines[0].split()[:2] == ["rank", "host"]  # For where widgets cannot show.

    local.on_ranks("import time\ndist.barrier() if rank else time.sleep(600)", "--background")
    try:
        rows[1].wait_until(lambda state: "waiting for rank 0 in barrier" in state["value"])
        footer.wait_until(lambda state: "time.sleep(600)" in state["value"])
    finally:
        local.run("%dist_interrupt")
    open_dashboard(local)

    assert VIEW not in cell.outputs[0]
    assert "A newer dashboard took over." in cell.text
    assert rows[0].is_closed


def test_a_double_click_on_restart_only_asks(local):
    local.on_ranks("kept = 1")
    _, _, (_, button), _ = open_dashboard(local)

    button.click()
    button.click()

    button.wait_until(lambda state: state["description"] == "Lose variables?")
    assert local.on_ranks("kept").text == "[ranks 0-1] 1"


@pytest.mark.slow
def test_restart_asks_first_and_spares_the_other_rank(notebook):
    notebook.run("%dist_init -n 2 --device cpu")
    notebook.on_ranks("kept = 1")
    cell, _, (_, button), _ = open_dashboard(notebook)

    button.click()
    button.wait_until(lambda state: state["description"] == "Lose variables?")
    button.click()
    button.wait_until(lambda state: state["disabled"])
    button.wait_until(lambda state: not state["disabled"])

    assert notebook.on_ranks("'kept' in dir()").lines == ["[rank 0] True", "[rank 1] False"]
    notebook.run("%dist_shutdown")
    assert "has since been shut down" in cell.text


@pytest.mark.slow
def test_a_terminal_gets_the_plain_table(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    code = "%load_ext nbdist\n%dist_init -n 1 --device cpu\n%dist_status --live"

    shown = subprocess.check_output([sys.executable, "-m", "IPython", "-c", code], text=True)

    assert shown.count("idle") == 2
    assert "This table is not live" in shown
