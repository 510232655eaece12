"""Every test runs twice: on local ranks over Gloo, and on two workers over zmq."""

import os
import re

import pytest

from tests.support import stopping
from tests.support.stopping import assert_healthy
from tests.support.workers import SUM

slow = pytest.mark.slow


@pytest.fixture(scope="module", params=["local", "remote"])
def cluster(request):
    notebook = request.getfixturevalue(request.param)
    stopping.prepare(notebook)
    return notebook


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=slow if case in ("new group", "process") else ())
        for case in stopping.STUCK
    ],
)
def test_stop_frees_a_cell_and_keeps_the_variables(cluster, case):
    stopping.check_stop(cluster, case)


def test_a_time_limit_frees_a_blocked_collective(cluster):
    text = cluster.fail(f"%%distributed --timeout 0.3\n{stopping.STUCK['collective']}")

    assert "--timeout of 0.3 s" in text
    cluster.run("%dist_wait")
    assert_healthy(cluster)


def test_stop_frees_a_rendezvous(cluster):
    cell = cluster.begin(
        "%%distributed\nprint('in')\n"
        "dist.distributed_c10d._get_default_store().get('nobody sets this')"
    )
    cell.wait_for_text(r"\[ranks 0-1\] in")

    assert "stopped at" in cell.stop().settle()
    assert_healthy(cluster)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no signal that reaches such code")
def test_stop_reaches_code_that_holds_the_gil(cluster):
    cell = cluster.begin(
        "%%distributed\nimport re; os.write(1, b'in\\n'); re.match('(a*)*b', 'a' * 99)"
    )
    cell.wait_for_text(r"\[ranks 0-1\] in")

    assert "stopped at" in cell.stop().settle()
    assert_healthy(cluster)


def test_a_rank_that_raises_releases_the_others(cluster):
    stopping.check_raising_rank(cluster)


def test_a_rank_that_raises_before_backward_takes_the_blame_alone(cluster):
    text = cluster.fail("%%distributed\nstep(lambda: 1 / (1 - rank))")

    assert text.count("Traceback") == 1
    assert text.splitlines()[-1].startswith("[rank 0] all_reduce")
    assert_healthy(cluster)


def test_a_collective_on_some_ranks_names_those_that_are_missing(cluster):
    assert "rank 1 is not running this cell" in cluster.fail(
        "%distributed --ranks 0 dist.all_reduce(x)"
    )
    assert_healthy(cluster)


def test_a_rank_that_finishes_early_is_named(cluster):
    assert re.search(r"rank 1 .* finished", cluster.fail("%distributed rank or dist.barrier()"))
    assert_healthy(cluster)


@pytest.mark.parametrize("case", stopping.MISMATCHES)
def test_a_mismatch_names_both_sides_and_nobody_dies(cluster, case):
    stopping.check_mismatch(cluster, case)


def test_an_unmatched_async_call_is_an_error_and_changes_nothing_later(cluster):
    text = cluster.fail(
        "%%distributed\nleft = torch.full((1,), 100.0)\n"
        "if rank == 0: dist.all_reduce(left, async_op=True)"
    )

    assert "all_reduce" in text
    assert_healthy(cluster)
    assert cluster.on_ranks("left").text == "[ranks 0-1] tensor([100.])"


def test_two_receives_are_a_deadlock(cluster):
    assert "Deadlock" in cluster.fail("%distributed dist.recv(x, 1 - rank)")
    assert_healthy(cluster)


def test_a_subgroup_works_after_a_fault_in_it(cluster):
    cluster.on_ranks("pair = dist.new_group([0, 1])")
    cluster.fail("%%distributed\n1 / rank\ndist.barrier(pair)")

    cell = cluster.on_ranks("one = torch.ones(1); dist.all_reduce(one, group=pair); one")

    assert cell.text == "[ranks 0-1] tensor([2.])"


def test_weights_that_a_fault_set_apart_are_reported_and_resynced(cluster):
    text = cluster.fail("%%distributed\nstep(before_step=lambda: 1 / rank)")

    assert "`%dist_resync model`" in text
    cluster.run("%dist_resync model optimizer")
    assert_healthy(cluster)


def test_an_error_does_not_pin_its_tensors(cluster):
    cluster.fail(
        "%%distributed\nimport weakref\nwatched = []\ndef work():\n"
        "    big = torch.ones(10 + rank); watched.append(weakref.ref(big)); dist.all_reduce(big)\n"
        "work()"
    )

    assert cluster.on_ranks("print(watched[0]())").text == "[ranks 0-1] None"


HOLDERS = """
import gc, weakref
gc.disable()
def hold():
    big = torch.ones(10); watched.append(weakref.ref(big)); return big
def function():
    big = hold(); 1 / 0
def generator():
    big = hold(); yield 1 / 0
async def coroutine():
    big = hold(); 1 / 0
def grouped():
    try: function()
    except Exception as error: errors = [error]
    raise ExceptionGroup('several', errors)
def survivor():
    try: 1 / 0
    except Exception as error: yield error
    yield 'alive'
"""


def test_whatever_a_failed_cell_held_is_freed_when_the_next_starts(local):
    local.on_ranks(HOLDERS, "--ranks 0")
    for call in ("function()", "[*generator()]", "await coroutine()", "grouped()", "hold().typo"):
        local.fail(f"%%distributed --ranks 0\nwatched = []\n{call}")

        assert local.on_ranks("print(watched[0]())", "--ranks 0").text == "[rank 0] None", call

    local.fail("%distributed --ranks 0 paused = survivor(); raise next(paused)")
    assert local.on_ranks("gc.enable(); print(next(paused))", "--ranks 0").text == "[rank 0] alive"


def test_a_background_cell_is_followed_inspected_and_stopped(cluster):
    cluster.on_ranks("def doze(): time.sleep(600)\nprint('in')\ndoze()", "--ranks 1 --background")

    assert "still busy" in cluster.fail("%distributed 1", "NbdistError")
    assert cluster.on_ranks("1", "--ranks 0").text == "[rank 0] 1"
    cluster.pump_until(
        lambda: "line 1: def doze" in cluster.run("%dist_status --stacks").text, "the stack"
    )
    assert "[rank 1] in" in cluster.run("%dist_interrupt").text
    assert (
        cluster.run("%dist_wait").text
        == cluster.run("%dist_interrupt").text
        == "Nothing is running."
    )


def test_a_background_cells_output_and_error_come_with_dist_wait(cluster):
    cluster.on_ranks(f"{SUM}\nratio = 1 / rank", "--background")

    cell = cluster.begin("%dist_wait").wait()

    assert cell.text == "[ranks 0-1] 3"
    assert "ZeroDivisionError" in cell.traceback


@slow
def test_a_rank_that_will_not_stop_is_named_and_restarted_alone(cluster):
    cell = cluster.begin(
        "%%distributed\nos.write(1, b'in\\n')\nsum(range(10**15)) if rank else dist.barrier()"
    )
    cell.wait_for_text("waiting for rank 1")

    assert re.search(r"rank 1 .* will not stop.*%dist_restart --ranks 1", cell.stop().traceback)
    cluster.run("%dist_restart --ranks 1")
    assert cluster.on_ranks("'x' in globals()").lines == ["[rank 0] True", "[rank 1] False"]
    stopping.prepare(cluster)
    assert_healthy(cluster)


@pytest.mark.parametrize(
    ("dying", "status"),
    [
        ("import faulthandler; faulthandler._sigsegv()", r"\S+.* in cell [0-9]+, line 1"),
        pytest.param("os.kill(os.getpid(), 9)", "-?9", marks=slow),
    ],
    ids=["segfault", "killed"],
)
def test_a_dead_rank_is_named_and_replaced_and_the_others_keep_everything(cluster, dying, status):
    stopping.check_death(cluster, dying, status)


def test_a_time_limit_ends_a_prompt_that_nobody_answers(local):
    assert "--timeout of 0.5 s" in local.fail("%distributed --ranks 0 --timeout 0.5 input()")
    local.client.get_stdin_msg(timeout=30)  # Or the next test would answer this prompt.


def test_a_step_that_is_cut_before_any_weight_changes_is_named(local):
    local.on_ranks(
        "net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "adam = torch.optim.Adam(net.parameters())\n"
        "def learn(): net(torch.randn(2)).sum().backward(); adam.step()\n"
        "from unittest.mock import patch"
    )
    assert "differ" not in local.fail("%%distributed\nlearn(); 1 / 0")

    text = local.fail(
        "%%distributed\nlearn()\n"
        "with patch.object(torch.Tensor, ('lerp_', 'addcdiv_')[rank], side_effect=MemoryError):\n"
        "    learn()"
    )

    assert "The optimizer states of `net` now differ: rank 0 against rank 1" in text
    local.run("%dist_resync net adam")
    assert "differ" not in local.fail("%%distributed\nlearn(); del learn; 1 / 0")
    local.on_ranks("del net, adam")
