"""`%dist_map`, with real ranks."""

import pytest

from tests.support.workers import SUM, init_line, joined

WAIT = """
import os, time
def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def value(notebook, expression):
    return notebook.run(f"print({expression})").text


def test_results_are_in_order_and_each_rank_is_alone(remote):
    remote.on_ranks("def squared(x): return x * x * dist.get_world_size()")
    cell = remote.run("%dist_map squared range(3000)")
    assert "3,000 items in" in cell.text
    assert value(remote, "results == [x * x for x in range(3000)]") == "True"
    assert remote.on_ranks(SUM).lines == ["[ranks 0-1] 3"]


def test_a_free_rank_takes_what_a_busy_one_has_not_begun(local):
    local.on_ranks(
        f"{WAIT}\ndef hold_first(x):\n"
        "    wait_for_file('last-item') if x == 0 else open('last-item', 'w') if x == 9 else 0\n"
        "    return rank"
    )
    local.run("%dist_map hold_first range(10) --as takers")
    assert value(local, "takers.count(takers[0])") == "1"


def test_the_notebooks_function_and_flags(local):
    local.run("def tagged(text): return text, rank")
    local.run("%dist_map tagged ['a --as b', {1}] --ranks 1 --as tags")
    assert value(local, "tags") == "[('a --as b', 1), ({1}, 1)]"
    local.run("%dist_map --as tags len []")
    assert value(local, "tags") == "[]"


def test_large_values_travel_in_parts(local):
    local.run("weights = torch.arange(700_000.0)\ndef times_weights(x): return x * weights")
    local.run("%dist_map times_weights [weights, 2, weights + 1]")
    check = "[torch.equal(y, x * weights) for x, y in zip([weights, 2, weights + 1], results)]"
    assert value(local, check) == "[True, True, True]"


def test_grouped_items_do_not_share_a_result(local):
    local.on_ranks("scratch = torch.zeros(1)\ndef reused(x): return scratch.fill_(x)")
    local.run("%dist_map reused range(100)")
    assert value(local, "[int(it) for it in results] == list(range(100))") == "True"


def test_an_error_names_its_item_and_keeps_the_finished(local):
    local.on_ranks("def inverse(x): return 1 / x")
    text = local.fail("%dist_map inverse [1, 2, 4, 0, 5] --ranks 1")
    assert "The item at index 3 (value 0) failed." in text
    assert "ZeroDivisionError" in text and "rank 1" in text
    assert "Kept: 3 results. None stands for the others, at 3, 4." in text
    assert value(local, "results") == "[1.0, 0.5, 0.25, None, None]"
    local.fail("%dist_map inverse [0]")
    assert value(local, "results[0]") == "1.0"


def test_stop_keeps_the_finished(local):
    local.on_ranks(
        f"{WAIT}\ndef stuck(x):\n    if x == 30: print('stuck'); time.sleep(600)\n    return x"
    )
    cell = local.begin("%dist_map stuck range(40) --ranks 0")
    cell.wait_for_text("stuck")
    assert "Kept: 30 results" in cell.stop().settle()
    assert cell.error == "KeyboardInterrupt"
    assert value(local, "results == [*range(30), *[None] * 10]") == "True"


def test_mistakes(local):
    local.run("import threading")
    local.on_ranks("import threading\ndef locked(x): return threading.Lock()")
    local.on_ranks("only_here = len", "--ranks 0")
    for line, error, expected in [
        ("locked", "NbdistError", "Give a function's name and its items"),
        ("nowhere [1]", "NbdistError", "no variable nowhere: define it"),
        ("locked nothing", "NbdistError", "no variable nothing"),
        ("locked 5", "NbdistError", "give a list"),
        ("locked [1] --as 2x", "NbdistError", "cannot be a variable's name"),
        ("only_here [1]", "NbdistError", "no only_here on rank 1"),
        ("str [1, threading.Lock()]", "NbdistError", "items[1] cannot be copied"),
        ("locked [1]", "RemoteError", "result cannot be copied"),
        ("rank [1]", "RemoteError", "name a function"),
    ]:
        assert expected in local.fail(f"%dist_map {line}", error), line


@pytest.mark.slow
def test_a_deadly_item_ends_one_rank_and_a_pc_that_leaves_is_replaced(notebook, tmp_path):
    options = [{"arguments": ["--rank", rank, "--procs", "1"]} for rank in "01"]
    with joined(notebook, init_line(2, "--device cpu"), tmp_path, *options) as (_, leaver, _):
        notebook.run("import os\ndef deadly(x): return os._exit(3) if x == 1 else x")
        notebook.on_ranks("kept = rank")
        assert "The item at index 1 (value 1) was running when its rank ended" in notebook.fail(
            "%dist_map deadly [0, 1]"
        )
        assert "True" in notebook.on_ranks("print('kept' in globals())").text
        go = tmp_path / "go"
        notebook.on_ranks(
            f"{WAIT}\ndef held(x):\n"
            "    if rank == 1: print('holding'); time.sleep(600)\n"
            f"    wait_for_file({str(go)!r})\n"
            "    return x, rank"
        )
        cell = notebook.begin("%dist_map held range(4)")
        cell.wait_for_text("holding")
        leaver.kill()
        go.touch()
        assert cell.wait().error is None, cell.traceback
        assert "left, and the others took over" in cell.text
        assert value(notebook, "results") == "[(0, 0), (1, 0), (2, 0), (3, 0)]"
