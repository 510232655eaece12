"""What a person sees in JupyterLab, with one rank in the notebook's machine and one on a worker."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from notebooks.refresh import FOLDER
from tests.support.lab import opened_lab, output_of
from tests.support.pictures import drawn_values
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, SUM, Worker, init_line

pytestmark = pytest.mark.slow

BROKEN = re.compile("Error displaying widget|Loading widget")
SOURCE = "async image => image.naturalWidth ? (await fetch(image.src)).text() : ''"

# The test decides when a cell goes on, by making a file.
GATE = """%%distributed
import pathlib, threading, time
def wait_for(name):
    while not pathlib.Path({folder!r}, name).exists():
        time.sleep(0.02)"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def lab(folder):
    with opened_lab(folder) as lab:
        lab.run("%load_ext nbdist")
        cell = lab.begin(init_line(1, "-n 1 --device cpu"))
        expect(output_of(cell)).to_contain_text("--code")
        address, code = re.search(JOIN_LINE, output_of(cell).inner_text()).groups()
        with Worker(folder / "pc", address, "--code", code):
            expect(output_of(lab.wait(cell)).locator("tbody tr")).to_have_count(2)
            lab.run(GATE.format(folder=str(folder)))
            yield lab


def test_lines_and_progress_bars_show_while_the_cell_runs(lab, folder):
    cell = lab.begin(
        "%%distributed\nfrom tqdm.auto import trange\nprint('started')\n"
        "for step in trange(4, mininterval=0, miniters=1):\n    if step == 2: wait_for('half')"
    )
    output = output_of(cell)
    expect(output).to_contain_text("[ranks 0-1] started")
    expect(output).to_contain_text(re.compile("50%.*50%", re.DOTALL))

    (folder / "half").touch()

    expect(output_of(lab.wait(cell))).not_to_contain_text("50%")
    assert sorted(re.findall(r"\[rank (.)\] 100%", output.inner_text())) == ["0", "1"]


def test_the_stop_button_frees_a_blocked_collective(lab):
    cell = lab.begin("%%distributed\nprint('in')\nwait_for('never') if rank else dist.barrier()")
    expect(output_of(cell)).to_contain_text("[ranks 0-1] in")

    lab.stop(cell)

    expect(output_of(cell)).to_contain_text("The ranks keep their variables")
    expect(output_of(lab.run(f"%%distributed\n{SUM}"))).to_have_text("[ranks 0-1] 3")


def test_tab_completes_a_workers_name(lab):
    lab.run("%%rank [1]\nonly_on_the_worker = 1")
    lab.write("%%rank [1]\nonly_on")

    lab.page.keyboard.press("Tab")

    expect(lab.page.locator(".jp-Completer-item")).to_contain_text("only_on_the_worker")
    lab.page.keyboard.press("Escape")


def test_a_threads_late_output_goes_to_its_own_cell(lab, folder):
    first = lab.run(
        "%%rank [1]\nthreading.Thread(target=lambda: (wait_for('late'), print('at last'))).start()"
    )
    second = lab.run("%%rank [1]\nprint('second')")

    (folder / "late").touch()

    expect(output_of(first)).to_have_text("[rank 1] at last")
    expect(output_of(second)).to_have_text("[rank 1] second")


def test_the_debugger_takes_commands(lab):
    cell = lab.begin("%%distributed\nif rank == 1: breakpoint()\ndist.barrier()")
    # An answered box lingers for half a second.
    box = cell.locator(".jp-OutputArea-child:not(.jp-OutputArea-stdin-hiding) .jp-Stdin-input")

    for command, shown in (("p rank + 41", "[rank 1] 42"), ("c", "ipdb> c")):
        box.fill(command)
        box.press("Enter")
        expect(output_of(cell)).to_contain_text(shown)

    output = output_of(lab.wait(cell))
    wait_for(lambda: output.inner_text().count("p rank + 41") == 1, "each command to stand once")


def test_the_dashboard_follows_the_ranks(lab):
    dashboard = output_of(lab.run("%dist_status --live"))
    expect(dashboard.get_by_role("button", name="Restart")).to_have_count(2)

    cell = lab.begin("%%distributed\nwait_for('never') if rank else dist.barrier()")

    expect(dashboard).to_contain_text("waiting for rank 1 in barrier")
    lab.stop(cell)
    expect(dashboard).to_contain_text(re.compile("idle.*idle", re.DOTALL))


def test_a_choice_in_the_browser_redraws_the_explorer(lab):
    explorer = output_of(lab.run("%dist_explore"))

    explorer.get_by_label("operation").select_option("all_to_all")

    def redrawn():
        picture = explorer.locator("img:visible").evaluate(SOURCE)
        return "all_to_all" in picture and picture

    assert drawn_values(wait_for(redrawn, "the new picture"))[0] == (["1", "2"], ["1", "11"])


def test_a_workers_slider_answers_even_after_the_page_is_reloaded(lab):
    lab.run("import ipywidgets  # Then the notebook's kernel has widgets of its own to list.")
    cell = lab.run(
        "%%rank [1]\nfrom ipywidgets import interact\n"
        "interact(lambda n: print(f'{n * n} on rank {rank}'), n=(0, 10));"
    )
    expect(output_of(cell)).to_contain_text("25 on rank 1")

    cell.locator(".noUi-handle").press("ArrowRight")
    expect(output_of(cell)).to_contain_text("36 on rank 1")

    lab.reload()
    lab.redraw_missed_widgets()
    cell.locator(".noUi-handle").press("ArrowRight")
    expect(output_of(cell)).to_contain_text("49 on rank 1")
    expect(output_of(cell)).not_to_contain_text("36 on rank 1")


def test_the_dashboard_is_live_after_a_reload_while_a_rank_with_a_widget_is_busy(lab):
    slider = output_of(lab.run("%%rank [1]\nimport ipywidgets\nipywidgets.IntSlider(37)"))
    dashboard = output_of(lab.run("%dist_status --live"))
    lab.run("%%distributed --background\nwait_for('never') if rank else dist.barrier()")

    lab.reload()
    lab.redraw_missed_widgets()

    expect(dashboard.get_by_role("button", name="Restart")).to_have_count(2)
    expect(slider.locator(".widget-readout")).to_have_text("37")
    lab.run("%dist_interrupt")
    expect(dashboard).to_contain_text(re.compile("idle.*idle", re.DOTALL), use_inner_text=True)


def test_after_a_reload_in_mid_training_the_whole_plot_and_result_come_back(lab, folder):
    cell = lab.begin(
        "%%distributed\nimport nbdist\nfor step in range(100):\n"
        "    if step == 50: print('half way'); wait_for('reloading')\n"
        "    nbdist.log(loss=(1 + rank) / (1 + step))\nprint('accuracy 0.97')"
    )
    expect(output_of(cell).locator("img")).to_be_visible()
    expect(output_of(cell)).to_contain_text("half way")

    lab.reload(meanwhile=(folder / "reloading").touch)
    again = output_of(lab.run("%dist_output"))

    expect(again).to_contain_text("[ranks 0-1] half way [ranks 0-1] accuracy 0.97")
    expect(again.locator("img")).to_be_visible()
    lab.save()
    assert "0.01 (100 values" in (lab.folder / "demo.ipynb").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_saved_notebook_reopens_without_a_widgets_error(lab, path):
    with lab.opened(path.name, path.read_text(encoding="utf-8")) as page:
        expect(page.locator(".jp-OutputArea-output").first).to_be_visible()
        expect(page.get_by_text(BROKEN).filter(visible=True)).to_have_count(0)
        expect(page.locator(".jp-RenderedText", has_text="No renderer")).to_have_count(0)


def test_a_flood_is_cut_and_its_marker_arrives(lab):
    cell = lab.run(
        "%%distributed\nfor line in range(200_000): print(rank, line)\nprint('the', 'marker')"
    )

    expect(output_of(cell)).to_contain_text("[ranks 0-1] the marker")
    logs = re.findall(r"lines cut here; the full log is (\S+)", output_of(cell).inner_text())
    assert len(logs) == 2
    assert "\n1 123456\n" in Path(max(logs)).read_text()
    assert "rate exceeded" not in lab.log.read_text()


def test_stop_works_during_a_flood(lab):
    cell = lab.begin("%%distributed\nwhile True: print(rank, time.time())")
    expect(output_of(cell)).to_contain_text("more lines appear here")

    lab.stop(cell)

    expect(output_of(cell)).to_contain_text("The ranks keep their variables")
    expect(output_of(lab.run(f"%%distributed\n{SUM}"))).to_have_text("[ranks 0-1] 3")
    assert "rate exceeded" not in lab.log.read_text()


def test_the_explorer_and_the_dashboard_stand_without_their_kernel(lab):
    """The last test here, as it ends the cluster."""
    cells = [lab.run(magic) for magic in ("%dist_explore", "%dist_status --live")]
    explorer, dashboard = map(output_of, cells)
    expect(dashboard.get_by_role("button", name="Restart")).to_have_count(2)
    expect(explorer.get_by_text("Not live")).to_be_hidden()
    lab.save()
    saved = json.loads((lab.folder / "demo.ipynb").read_text(encoding="utf-8"))
    saved["cells"] = saved["cells"][-2:]

    with lab.opened("copy.ipynb", json.dumps(saved)) as page:
        expect(page.get_by_text("Error displaying widget")).to_have_count(2)
        expect(page.get_by_text(BROKEN).filter(visible=True)).to_have_count(0)
        expect(page.get_by_text("Not live").filter(visible=True)).to_have_count(2)
        expect(page.locator(".jp-OutputArea").locator("img:visible, table:visible")).to_have_count(
            2
        )

    lab.restart_kernel()
    expect(explorer.get_by_text("Not live")).to_be_visible()
    expect(dashboard.get_by_role("button", name="Restart")).to_have_count(0)
    expect(dashboard.locator("table:visible")).to_have_count(1)
