"""`%dist_map`, with real ranks."""

import psutil
import pytest

from tests.support.waiting import wait_for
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
        "    open(f'item-{x}', 'w').close()\n"
        "    for other in range(10 * (x == 0)): wait_for_file(f'item-{other}')\n"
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


def test_rest_runs_only_what_did_not_finish_even_if_that_gave_none(local):
    local.on_ranks("calls = []\ndef picky(x):\n    calls.append(x)\n    return x and 6 // (x - 3)")
    text = local.fail("%dist_map --ranks 0 picky [None, 2, 3, 4] --as picked  # a comment")
    line = "%dist_map picky [None, 2, 3, 4] --ranks 0 --as picked --rest"
    assert f"The results are in `picked`. To finish the rest: {line}" in text
    for items, how in ("None, 2, 4, 3", "their values or order"), ("3, 4", "2 now, and 4 then"):
        assert how in local.fail(f"%dist_map --rest picky [{items}] --as picked", "NbdistError")
    local.run("picked.clear()")
    local.on_ranks("calls = []\ndef picky(x): calls.append(x); return -x")
    assert "also has the 2 results from before" in local.run(line).text
    assert value(local, "picked") == "[None, -6, -3, -4]"
    assert "Nothing is left to do" in local.run(line).text
    assert local.on_ranks("print(calls)", "--ranks 0").text == "[rank 0] [3, 4]"


def test_another_map_into_the_name_loses_no_result(local):
    local.on_ranks("def inverse(x): return 1 / x")
    local.fail("%dist_map inverse [1, 2, 0] --ranks 0 --as again")
    local.fail("%dist_map inverse [0] --as again")
    text = local.run("%dist_map inverse [4] --as again").text
    assert "An earlier map into `again` has 2 of its 3 results" in text
    assert "now in `again_earlier`" in text
    assert value(local, "again, again_earlier") == "[0.25] [1.0, 0.5, None]"
    local.run("%dist_map str [1, 2, 0] --as again_earlier --rest")
    assert value(local, "again_earlier") == "[1.0, 0.5, '0']"
    assert "replace the 1 value in `again`" in local.run("%dist_map str [1] --as again").text


def test_rest_never_mixes_in_the_results_of_an_earlier_map_of_another_function(local):
    local.on_ranks("def inverse(x): return 1 / x")
    local.fail("%dist_map inverse [1, 0] --ranks 0 --as mixed")
    local.fail("%dist_map len [1, 0] --as mixed")
    local.run("%dist_map str [1, 0] --as mixed --rest")
    assert value(local, "mixed, mixed_earlier") == "['1', '0'] [1.0, None]"


def test_keep_going_lists_the_failed_at_the_end(remote):
    remote.on_ranks("def odd(x): return 1 // (x % 2) if x < 28 else sys.exit(1)\nimport sys")
    text = remote.fail("%dist_map --keep-going odd range(30) --as odds")
    assert "The item at index 2 (value 2) failed. On rank " in text
    assert "ZeroDivisionError: integer division or modulo by zero (cell " in text
    assert "6 more items failed." in text and "Kept: 14 results" in text
    assert value(remote, "odds == [None, 1] * 14 + [None] * 2") == "True"
    remote.run("%dist_map abs range(30) --as odds --rest")
    assert value(remote, "odds[:4]") == "[0, 1, 2, 1]"


def test_a_batch_gives_one_result_for_each_item(local):
    local.on_ranks(
        "def sized(xs): return torch.tensor([[x, len(xs) // (7 not in xs)] for x in xs])"
    )
    text = local.fail("%dist_map sized range(10) --batch 4 --keep-going --as rows")
    assert "The batch of the items at 4, 5, 6, 7 failed." in text
    local.fail("%dist_map sized range(10) --batch 1 --keep-going --as rows --rest")
    rows = [[x, 4] for x in range(4)] + [[x, 1] for x in (4, 5, 6)] + [None, [8, 2], [9, 2]]
    assert value(local, "[row if row is None else row.tolist() for row in rows]") == str(rows)


def test_what_is_past_the_limit_needs_the_notebook(remote):
    remote.run("from nbdist.features.map import tasks\nlimits = vars(tasks).copy()")
    remote.run("tasks.AHEAD_BYTES = tasks.BACKGROUND_BYTES = 5000")
    try:
        remote.run("table = bytes(2**21)\ndef size(x): return len(x) + len(table)")
        remote.run("blobs = [bytes(n) for n in [900] * 20 + [2**21, 5, 2**21]]")
        assert "need the laptop awake" in remote.run("%dist_map size blobs").text
        assert value(remote, "results == [len(it) + 2**21 for it in blobs]") == "True"
        text = remote.fail("%dist_map len blobs --background", "NbdistError")
        assert "the most that a machine takes ahead" in text
    finally:
        remote.run("vars(tasks).update(limits)")


def test_maps_wait_their_turn_and_go_on_while_the_laptop_sleeps(remote, tmp_path):
    remote.on_ranks(WAIT)
    go, laptop = tmp_path / "go", psutil.Process(remote.process.pid)
    remote.on_ranks(
        f"wait_for_file({str(go)!r})\ndef mark(x):\n"
        f"    open(os.path.join({str(tmp_path)!r}, f'{{x}}.done'), 'x').close()\n"
        "    return x",
        "--background",
    )
    assert "is queued" in remote.run("%dist_map mark range(20) --as first --background").text
    remote.run("%dist_map mark range(20, 40) --as second --background")
    assert "too" in remote.fail("%dist_map mark [] --as second --background", "NbdistError")
    laptop.suspend()
    try:
        go.touch()
        wait_for(lambda: len(list(tmp_path.glob("*.done"))) == 40, "all the items")
    finally:
        laptop.resume()
    remote.run("%dist_wait")
    assert value(remote, "first + second == list(range(40))") == "True"
    assert remote.run("%dist_wait").text == "Nothing is running."


def test_interrupt_keeps_the_finished_and_drops_the_queued(local):
    local.on_ranks(f"{WAIT}\ndef slow(x): return x or open('slow', 'w').close() or time.sleep(600)")
    local.run("%dist_map slow [1, 0] --ranks 0 --as cut --background")
    local.run("%dist_map slow [1] --ranks 0 --as never_run --background")
    wait_for((local.folder / "slow").exists, "the second item")
    local.begin("%dist_interrupt").settle()
    local.run("%dist_wait")
    assert value(local, "cut, 'never_run' in globals()") == "[1, None] False"
    assert local.run("%dist_wait").text == "Nothing is running."


def test_the_same_from_python(local):
    local.run("import nbdist.notebook.extension as e\napi = e._loaded[get_ipython()][0].api")
    local.run(
        "def root(xs): return (1 / x for x in xs)\n"
        "try: api.map(root, [1, 0, 2], name='own', batch=1, keep_going=True)\n"
        "except Exception as error: seen = error.results, list(error.failures)\n"
        "assert api.map(str, [1, 0, 2], name='own', rest=True, background=True) is None\n"
        "api.wait()"
    )
    assert value(local, "seen, api.results['own']") == "([1.0, None, 0.5], [1]) [1.0, '0', 0.5]"


def test_an_item_too_large_for_one_card_runs_on_the_larger(two_cards):
    two_cards.on_ranks(
        "def fill(mib): return torch.empty(mib << 18, device=device).is_cuda, rank\n"
        "torch.cuda.simulated.limit_bytes(torch.cuda.memory_allocated() + (8 << 20 << 2 * rank))"
    )
    try:
        two_cards.run("%dist_map fill [16, 1, 16, 1]")
        assert value(two_cards, "results[::2]") == "[(True, 1), (True, 1)]"
        text = two_cards.fail("%dist_map fill [64]")
        assert "rank 1" in text and "OutOfMemoryError" in text
    finally:
        two_cards.on_ranks("torch.cuda.simulated.limit_bytes()")


def test_mistakes(local):
    local.run("import threading")
    local.on_ranks("import threading\ndef locked(x): return threading.Lock()")
    local.on_ranks("def only_first(batch): return batch[:1]")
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
        ("str [1] --batch 0", "NbdistError", "whole number of items above zero"),
        ("str [1, threading.Lock()] --batch 2", "NbdistError", "items[1] cannot be copied"),
        ("str [1] --rest --as never", "NbdistError", "no unfinished map into `never`"),
        ("len [1, 2] --batch 2", "RemoteError", "returned a value of type int for a batch of 2"),
        ("dict.fromkeys [1, 2] --batch 2", "RemoteError", "returned a value of type dict"),
        ("only_first [1, 2] --batch 2", "RemoteError", "returned 1 result for a batch of 2"),
    ]:
        assert expected in local.fail(f"%dist_map {line}", error), line


@pytest.mark.slow
def test_a_deadly_item_ends_one_rank_and_a_pc_that_leaves_is_replaced(notebook, tmp_path):
    options = [{"arguments": ["--rank", rank, "--procs", "1"]} for rank in "01"]
    options[0]["env"] = {"NBDIST_HOME": str(notebook.folder / ".nbdist")}  # As on the laptop.
    with joined(notebook, init_line(2, "--device cpu"), tmp_path, *options) as (_, leaver, _):
        notebook.run("import os\ndef deadly(x): return os._exit(3) if x == 1 else x")
        notebook.on_ranks("kept = rank")
        assert "The item at index 1 (value 1) was running when its rank ended" in notebook.fail(
            "%dist_map deadly [0, 1]"
        )
        assert "True" in notebook.on_ranks("print('kept' in globals())").text
        notebook.run("%dist_map deadly [1, 0] --ranks 0 --as cut --background")
        assert "The map lost rank 0 (" in notebook.begin("%dist_wait").wait().text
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
