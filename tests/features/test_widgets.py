import pytest

from nbdist.features.widgets.updates import merge_updates
from tests.support.frontend import ask, widgets_in
from tests.support.workers import SUM


def show(notebook, code, flags="--ranks 1"):
    cell = notebook.on_ranks(f"import ipywidgets as w\n{code}", flags)
    return cell, *widgets_in(notebook, cell)


def printed(state):
    return "".join(output.get("text", "") for output in state["outputs"])


def test_each_ranks_slider_answers_between_cells(local):
    _, first, second = show(local, "slider = w.IntSlider(rank); slider", "")

    change = second.set(value=42)

    second.wait_until(lambda state: state["value"] == 42)
    assert second.messages[-1]["parent_header"]["msg_id"] == change
    assert first.state["value"] == 0
    assert local.on_ranks("slider.value").lines == ["[rank 0] 0", "[rank 1] 42"]


def test_a_widget_moves_while_its_cell_runs(local):
    cell = local.begin(
        "%%rank [1]\nimport time, ipywidgets as w\n"
        "bar = w.IntProgress(); display(bar); bar.value = 7; time.sleep(600)"
    )
    try:
        (bar,) = local.pump_until(lambda: widgets_in(local, cell), "the widget")
        assert bar.wait_until(lambda state: state["value"] == 7)
    finally:
        cell.stop()


def test_a_tight_loops_updates_are_merged_and_the_last_arrives(local):
    _, bar = show(
        local, "bar = w.IntProgress(max=3000); display(bar)\nfor _ in range(3000): bar.value += 1"
    )

    assert bar.state["value"] == 3000
    assert len(bar.messages) < 1000


def test_bytes_travel_both_ways(local):
    _, image = show(local, "image = w.Image(value=bytes(range(256))); image")
    assert image.state["value"] == bytes(range(256))

    image.set(value=b"\x00\xff")

    image.wait_until(lambda state: state["value"] == b"\x00\xff")
    assert local.on_ranks("bytes(image.value)", "--ranks 1").text == r"[rank 1] b'\x00\xff'"


def test_an_oversized_update_is_refused_in_words(local):
    cell, image = show(local, "image = w.Image(); display(image); image.value = bytes(17 * 2**20)")

    assert "17 MiB was not sent" in cell.text
    assert image.state["value"] == b""


def test_merging_updates_keeps_each_attributes_newest_bytes():
    def update(state, **buffers):
        data = {"method": "update", "state": state, "buffer_paths": [[key] for key in buffers]}
        return {"content": {"data": data}, "buffers": list(buffers.values())}

    merged = merge_updates(
        update({"a": 1, "d": 1}, b=b"old", c=b"kept"), update({"a": 2}, b=b"new", d=b"now bytes")
    )

    assert merged == update({"a": 2}, c=b"kept", b=b"new", d=b"now bytes")


def test_an_output_widget_takes_text_displays_and_errors(local):
    cell, out = show(
        local,
        "out = w.Output(); display(out)\n"
        "with out: print('gone')\n"
        "out.clear_output()\n"
        "with out:\n"
        "    print('inside'); display('old', display_id=True).update('new'); 1 / 0\n"
        "print('outside')",
    )

    text, display, error = out.state["outputs"]
    assert text["text"] == "inside\n"
    assert display["data"] == {"text/plain": "'new'"}
    assert error["ename"] == "ZeroDivisionError"
    assert "[rank 1] outside" in cell.lines
    assert "inside" not in cell.text


def test_interact_redraws_and_shows_its_errors(local):
    _, box = show(local, "w.interact(lambda n: print(12 // n, 'on', rank), n=(0, 6));")
    slider, out = box.children
    assert printed(out.state) == "4 on 1\n"

    slider.set(value=6)
    assert out.wait_until(lambda state: printed(state) == "2 on 1\n")

    slider.set(value=0)
    assert out.wait_until(lambda state: state["outputs"][0].get("ename") == "ZeroDivisionError")


def test_a_callback_prints_and_fails_under_its_widget(local):
    cell, button = show(
        local, "button = w.Button(); button.on_click(lambda _: (print('hi'), 1 / 0)); button"
    )
    later = local.on_ranks("print('later')")

    button.click()

    cell.wait_for_text(r"(?s)\[rank 1\] hi.*ZeroDivisionError")
    assert widgets_in(local, cell)
    assert later.text == "[ranks 0-1] later"


def test_a_callbacks_table_stays_a_table(local):
    cell, button = show(
        local,
        "from IPython.display import HTML\nbutton = w.Button()\n"
        "button.on_click(lambda _: (print('<i>'), display(HTML('<b>rich</b>')))); button",
    )

    button.click()

    html = local.pump_until(lambda: cell.outputs[-1].get("text/html"), "the table")
    assert "<b>rich</b>" in html and "[rank 1] &lt;i&gt;" in html


def test_after_a_reload_a_callback_prints_in_reply_to_the_click(local):
    _, button = show(local, "button = w.Button(); button.on_click(lambda _: print('hi')); button")
    button.send({"method": "request_state"})

    click = button.send({"method": "custom", "content": {"event": "click"}})

    def replies():
        ours = (it for it in local.messages if it["parent_header"].get("msg_id") == click)
        return "".join(it["content"].get("text", "") for it in ours)

    assert local.pump_until(replies, "the print") == "[rank 1] hi\n"


def test_a_reloaded_page_gets_a_busy_ranks_widget_as_it_stands(local):
    _, image = show(local, "image = w.Image(value=b'old', width=1); image")
    local.on_ranks(
        "import os, time\nimage.value = b'new'\n"
        "while not os.path.exists('reloaded'): time.sleep(0.01)",
        "--ranks 1 --background",
    )
    try:
        image.wait_until(lambda state: state["value"] == b"new")
        image.set(height="7")

        asked = image.send({"method": "request_state"})

        local.pump_until(
            lambda: image.messages[-1]["parent_header"]["msg_id"] == asked, "its state"
        )
    finally:
        (local.folder / "reloaded").touch()
    reply = image.messages[-1]
    local.run("%dist_wait")
    data = reply["content"]["data"]
    state = data["state"]
    assert (state["_model_name"], state["width"], state["height"]) == ("ImageModel", "1", "7")
    assert (data["method"], data["buffer_paths"]) == ("update", [["value"]])
    assert list(map(bytes, reply["buffers"])) == [b"new"]


def test_the_timeline_outlasts_a_move_of_an_older_slider(local):
    _, slider = show(local, "w.IntSlider()")
    local.on_ranks(SUM)
    slider.set(value=3)
    slider.wait_until(lambda state: state["value"] == 3)

    assert "No record" not in local.run("%dist_timeline").text


@pytest.mark.parametrize("stuck", ["time.sleep(600)", "dist.recv(torch.ones(1), 0)"])
def test_a_stuck_callback_is_explained_and_stop_ends_it(local, stuck):
    made, button = show(
        local,
        f"import time\nbutton = w.Button()\nbutton.on_click(lambda _: (print('in'), {stuck}))\n"
        "button",
    )
    button.click()
    made.wait_for_text(r"\] in")

    cell = local.begin("%%rank [1]\npass")
    cell.wait_for_text("Waiting for a widget's callback", 20)
    cell.stop()

    assert "stopped" in cell.settle()
    assert local.on_ranks(SUM).text == "[ranks 0-1] 3"


def test_a_collective_in_a_callback_fails_at_once(local):
    made, button = show(
        local, "button = w.Button(); button.on_click(lambda _: dist.barrier()); button"
    )

    button.click()

    made.wait_for_text("barrier cannot run in a widget's callback")
    assert local.on_ranks(SUM).text == "[ranks 0-1] 3"


def test_a_widget_closed_on_its_rank_is_forgotten(local):
    _, label = show(local, "label = w.Label(); label")
    assert label.id in ask(local, local.client.comm_info())["comms"]

    local.on_ranks("label.close()", "--ranks 1")

    assert label.is_closed
    assert label.id not in ask(local, local.client.comm_info())["comms"]


@pytest.mark.slow
def test_widgets_close_when_their_rank_ends(notebook):
    notebook.run("%dist_init -n 2 --device cpu")
    _, first, second = show(notebook, "w.Label()", "")

    notebook.fail("%%rank [1]\nimport os; os._exit(3)")
    assert (first.is_closed, second.is_closed) == (False, True)

    notebook.run("%dist_mode --enable")
    notebook.run("%dist_reset")
    assert first.is_closed
    assert notebook.run("'in the notebook'").text == "'in the notebook'"
    assert "no cluster" in notebook.fail("%sync", "NbdistError")
