"""Everyday mistakes: each costs one cell, says why, and leaves the group working."""

import warnings

import numpy
import pytest
import torch

from nbdist.group.transport.reductions import combine, unscaled
from tests.group.harness import Ranks, ending
from tests.support.waiting import wait_for

SLEEP = "[time.sleep(0.01) for _ in range(10**5)]"


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("all_reduce(ones(100))", "all_reduce(ones(200))", ["float32[100]", "float32[200]"]),
        ("all_reduce(ones(9))", "all_reduce(ones(10**5))", ["float32[9]", "float32[100000]"]),
        ("all_reduce(ones(2, 3))", "all_reduce(ones(3, 2))", ["[2, 3]", "[3, 2]"]),
        ("all_reduce(ones(2))", "all_reduce(ones(2).int())", ["float32[2]", "int32[2]"]),
        ("all_reduce(ones(2))", "all_reduce(ones(2), dist.ReduceOp.MAX)", ["SUM", "MAX"]),
        ("all_reduce(ones(2))", "broadcast(ones(2), 0)", ["all_reduce", "broadcast"]),
        ("all_reduce(ones(2))", "all_reduce(ones(2).to_sparse())", ["sparse float32[2]"]),
        ("broadcast(ones(2), 0)", "broadcast(ones(2), 1)", ["from rank 0", "from rank 1"]),
        (
            "all_to_all_single(ones(2), ones(2))",
            "all_to_all_single(ones(3), ones(2), [2, 1], [1, 1])",
            ["Rank 0 sends float32[1] where rank 1 expects float32[2]"],
        ),
        ("send(ones(200), 1)", "recv(ones(100), 0)", ["send float32[200]", "recv float32[100]"]),
        ("send(ones(10**5), 1)", "recv(ones(10**5).int())", ["float32", "int32"]),
    ],
)
def test_a_mismatch_names_both_sides_and_their_lines(two, first, second, words):
    endings = two.attempt(f"""
        ones = torch.ones
        if rank == 0: dist.{first}
        if rank == 1: dist.{second}
    """)

    assert [end.error for end in endings] == ["CollectiveMismatch"] * 2
    assert endings[0].message == endings[1].message
    for word in [*words, "rank 0 (pc0)", "rank 1 (pc1)", "cell 7, line 2", "cell 7, line 3"]:
        assert word in endings[0].message
    assert two.sums_are_right()


def test_a_cell_may_catch_a_mismatch_and_go_on(three):
    results = three.run("""
        x = torch.ones(2 + (rank == 1))
        try:
            dist.all_reduce(x)
        except RuntimeError:
            dist.all_reduce(x[:1])
        result = x[:2].tolist()
    """)

    assert results == [[3, 1]] * 3


@pytest.mark.parametrize(
    "call", ["all_reduce(torch.ones(10**5))", "recv(torch.ones(1), 1)", "send(torch.ones(1), 1)"]
)
@pytest.mark.parametrize(("leave", "words"), [("1 / 0", "raised"), ("pass", "finished the cell")])
def test_a_rank_that_leaves_releases_the_others(three, call, leave, words):
    first, _, last = three.attempt(f"if rank == 1: {leave}\nelse: dist.{call}")

    for end in (first, last):
        assert end.error == "CollectiveAbandoned"
        assert f"cell 7, line 2 cannot complete: rank 1 (pc1) {words}" in end.report.released
        assert end.report.released_by == (1,)
    assert three.sums_are_right()


def test_the_end_of_a_chain_of_waiting_ranks_names_the_first_cause(three):
    endings = three.attempt("1 / rank\ndist.recv(torch.ones(1), rank - 1)")

    assert [end.report.released_by for end in endings] == [(), (0,), (0,)]


def test_a_recv_from_anyone_waits_while_anyone_is_left(three):
    sources = three.run("""
        if rank == 0:
            result = dist.recv(torch.ones(1))
        if rank == 2:
            time.sleep(0.3)
            dist.send(torch.ones(1), 0)
    """)
    alone = three.attempt("if rank == 0: dist.recv(torch.ones(1))")[0]

    assert sources[0] == 2
    assert "finished the cell" in alone.message


def test_cells_on_disjoint_ranks_run_side_by_side(rank_pool, transport):
    ranks = Ranks(rank_pool.take(4), transport)
    ranks.run("group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]")
    code = "x = torch.full((10**5,), rank); dist.all_reduce(x, group=group); result = x[0].item()"

    running = ranks.start(code, [0, 1]) + ranks.start(code, [2, 3])
    (refused,) = ranks.attempt("dist.barrier(group)", [2])

    assert [ending(future).result for future in running] == [1, 1, 5, 5]
    assert "rank 3 is not running this cell" in refused.message
    assert refused.report.released == ""
    assert ranks.sums_are_right()


def test_new_group_works_after_only_one_rank_called_it(two):
    two.attempt("1 / rank\ndist.new_group([0, 1])")

    results = two.run("""
        x = torch.ones(10**5)
        dist.all_reduce(x, group=dist.new_group([0, 1]))
        result = x[0].item()
    """)

    assert results == [2, 2]


def test_an_unmatched_async_call_is_an_error_and_never_pairs_later(two):
    first, second = two.attempt("""
        x = torch.full((3,), 100.0)
        if rank == 0:
            dist.all_reduce(x, async_op=True)
    """)

    assert "all_reduce at cell 7, line 3" in first.report.error
    assert not (first.error or second.error or second.report.error)
    assert two.sums_are_right()
    assert two.run("result = x.tolist()") == [[100] * 3] * 2


def test_a_cell_ends_only_when_its_async_calls_have(two):
    two.run("x = torch.ones(10**6); time.sleep(rank / 10); dist.all_reduce(x, async_op=True)")

    assert two.run("result = x.unique().tolist()") == [[2], [2]]


@pytest.mark.parametrize("length", [1, 10**5])
def test_an_isend_or_irecv_may_outlive_its_cell(two, length):
    two.run(f"x = torch.ones({length}); work = dist.isend(x, 1)", [0])
    two.run(f"x = torch.zeros({length}); dist.recv(x, 0); work = dist.irecv(x, 0)", [1])
    two.run("work.wait(); dist.send(x * 5, 1)", [0])

    assert two.run("work.wait(); result = x[-1].item()", [1]) == [5]


def test_a_failed_cell_takes_its_sends_back(two):
    two.attempt("if rank == 0: dist.isend(torch.tensor(100), 1); 1 / 0")

    results = two.run("""
        x = torch.tensor(3 - rank)
        dist.recv(x, 0) if rank else dist.send(x, 1)
        result = x.item()
    """)

    assert results == [3, 3]


def test_a_send_is_taken_back_though_the_next_cell_outruns_the_news(two, tmp_path):
    two.attempt("""
        if rank == 0:
            dist.isend(torch.tensor(100), 1)
            delayed = []
            world.mesh.send = lambda *it: delayed.append(it)
            1 / 0
    """)

    results = two.run(f"""
        import pathlib, time
        x, is_receiving = torch.tensor(3 - rank), pathlib.Path({str(tmp_path / "sign")!r})
        if rank == 1:
            work = dist.irecv(x, 0)
            is_receiving.touch()
            work.wait()
        else:
            while not is_receiving.exists():
                time.sleep(0.01)
            with world.mesh:
                del world.mesh.send
                for it in delayed:
                    world.mesh.send(*it)
            dist.send(x, 1)
        result = x.item()
    """)

    assert results == [3, 3]


@pytest.mark.parametrize(
    "code",
    [
        "dist.recv(x, (rank + 1) % 3)",
        "dist.send(x, (rank + 1) % 3)",
        "dist.recv(x)",
        "dist.send(x, 1, tag=1) if rank == 0 else dist.recv(x, 0, tag=2)",
        "dist.recv(x, 0) if rank == 2 else dist.barrier()",
        "dist.barrier(pairs[rank])",
        "dist.barrier(async_op=True) if rank else dist.recv(x, 1)",
    ],
)
def test_a_deadlock_is_reported_alike_on_all_ranks(three, code):
    three.run("x = torch.ones(1); pairs = [dist.new_group([r, (r + 1) % 3]) for r in range(3)]")

    texts = {end.message or end.report.error for end in three.attempt(code)}

    assert len(texts) == 1
    assert all(text.startswith("Deadlock: ranks") and "cell 7, line 1" in text for text in texts)
    assert three.sums_are_right()


def test_a_slow_rank_is_shown_and_waited_for(three):
    running = three.start("""
        while rank == 2 and "go" not in globals():
            time.sleep(0.01)
        dist.recv(torch.ones(1), 1) if rank == 0 else dist.barrier(dist.new_group([1, 2]))
        if rank == 1:
            dist.send(torch.ones(1), 0)
    """)

    wait_for(lambda: three.wait_until_blocked(1)["seconds"] > 0.5, "several rounds of probes")
    waits = three.everywhere("waiting")
    three[2].call("define", "go")

    assert [(at["operation"], at["ranks"]) for at in waits[:2]] == [("recv", [1]), ("barrier", [2])]
    assert (waits[0]["where"], waits[2]) == ("cell 7, line 3", None)
    assert not any(ending(future).error for future in running)


@pytest.mark.parametrize("reduction", ["SUM", "PRODUCT", "MIN", "MAX", "AVG"])
def test_a_reduction_warns_of_nothing(reduction):
    total = bytearray(numpy.float32([2, 5]).tobytes())
    expected = {"PRODUCT": [6, 20], "MIN": [2, 4], "MAX": [3, 5]}.get(reduction, [5, 9])

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        term = bytearray(numpy.float32([3, 4]).tobytes())
        combine(total, [term], torch.float32, unscaled(reduction))

    assert numpy.frombuffer(total, "float32").tolist() == expected


def test_monitored_barrier_names_the_late_rank(two):
    early, late = two.attempt("""
        from datetime import timedelta
        if rank == 1:
            try:
                dist.recv(torch.ones(1), 0)
            except RuntimeError:
                pass
        dist.monitored_barrier(timeout=timedelta(seconds=0.2))
    """)

    assert "rank 1 (pc1) did not arrive" in early.message
    assert late.error == "CollectiveAbandoned"


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(10**5))",
        "dist.all_reduce(torch.ones(1), async_op=True).wait()",
        "dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()",
        "dist.all_reduce(torch.ones(1), async_op=True)",
        "dist.recv(torch.ones(1), 1)",
        "dist.send(torch.ones(1), 1)",
    ],
)
def test_stop_frees_a_blocked_rank(two, call):
    blocked, sleeping = two.start(f"kept = 5\n{SLEEP} if rank else {call}")
    two.wait_until_blocked(0)

    two[0].call("stop")
    stopped = ending(blocked)
    wait_for(lambda: two[1].call("has", "kept"), "rank 1 to start")
    two[1].call("stop")

    assert stopped.error or "was stopped" in stopped.report.error
    assert ending(sleeping).error == "KeyboardInterrupt"
    assert two.sums_are_right()
    assert two.run("result = kept") == [5, 5]


def test_interrupts_at_any_moment_leave_the_group_sound(three):
    code = """
        import itertools
        for step in itertools.count():
            x = torch.full((10**5 if step % 4 == 0 else 3,), float(step))
            work = dist.isend(x.clone(), (rank + 1) % 3)
            dist.recv(x, (rank - 1) % 3)
            work.wait()
            dist.all_reduce(x, async_op=True).wait() if step % 3 else dist.all_reduce(x)
            assert x[0] == x[-1] == 3 * step
            started = True
    """
    for attempt in range(6):
        three.run("globals().pop('started', None)")
        running = three.start(code)
        wait_for(lambda: three[attempt % 3].call("has", "started"), "the loop")  # noqa: B023

        three[attempt % 3].call("stop", attempt % 2 == 0)

        errors = {ending(future).error for future in running}
        assert errors <= {"KeyboardInterrupt", "CollectiveAbandoned"}
        assert three.sums_are_right()


@pytest.mark.parametrize("call", ["all_reduce(x)", "all_reduce(x, async_op=True)", "irecv(x, 1)"])
def test_a_failed_call_does_not_keep_its_tensor(two, call):
    two.attempt(f"""
        import gc, weakref
        gc.disable()
        x = torch.ones(10**5)
        reference = weakref.ref(x)
        if rank == 0:
            work = dist.{call}
            work.wait()
    """)

    assert two.run("del x; result = reference() is None; gc.enable()") == [True, True]


def test_a_call_that_had_to_wait_does_not_keep_its_tensor(two):
    freed = two.run("""
        import time, weakref
        reference = weakref.ref(x := torch.ones(10))
        time.sleep(0.3 * rank)  # Meanwhile the deadlock watch takes note of rank 0's call.
        dist.all_reduce(x)
        del x
        result = reference() is None
    """)

    assert freed == [True, True]


def test_the_call_that_builds_a_gloo_group_does_not_keep_its_tensor(two):
    two.run("""
        import weakref
        x, group = torch.ones(10**5), dist.new_group()
        dist.all_reduce(x, group=group)
        reference = weakref.ref(x)
        del x
    """)

    assert wait_for(lambda: all(two.run("result = reference() is None")), "the tensor to be freed")


def test_pasted_script_code_adopts_the_group(two):
    results = two.run("""
        import contextlib, io
        with contextlib.redirect_stderr(io.StringIO()) as said:
            dist.init_process_group("gloo", "tcp://127.0.0.1:1", rank=rank, world_size=2)
            dist.destroy_process_group()
            gone = not dist.is_initialized()
            dist.init_process_group(backend="nccl")
        x = torch.ones(10**5)
        dist.all_reduce(x, group=dist.new_group(backend="nccl"))
        result = [gone, "NCCL" in said.getvalue(), dist.get_backend(), x[0].item()]
        if rank == 0:
            dist.destroy_process_group()
    """)
    refused = two.attempt("dist.init_process_group('gloo', rank=0, world_size=1)")

    assert results == [[True, True, "gloo", 2]] * 2
    assert all("of the cluster's 2" in end.message for end in refused)
    assert two.sums_are_right()


def test_a_recv_gets_an_earlier_cells_isend_that_a_slow_link_delivers_late(two):
    delay_until_asked = """
        from unittest import mock
        mesh, hear = world.mesh, world.mesh.on_message
        with mock.patch.object(mesh, "send") as send:
            work = dist.isend(torch.tensor([7]), 1)
        def offer_first(*arguments):
            mesh.on_message = hear
            mesh.send(*send.call_args.args)
            hear(*arguments)
        mesh.on_message = offer_first
    """
    two.run(delay_until_asked, [0])

    assert two.run("x = torch.tensor([0]); dist.recv(x, 0); result = x.item()", [1]) == [7]
