"""Faults after which something must be rebuilt: a cut transfer, a death, a new cluster."""

import sys

import pytest

from tests.group.harness import Ranks, ending
from tests.support.waiting import wait_for

# Rank 1 passes the check, then stalls before it moves any data.
CUT_SHORT = """
    from unittest import mock
    from nbdist.group.movers import moving
    real_move = moving.move
    def stall(*arguments):
        while "go" not in globals():
            time.sleep(0.01)
        real_move(*arguments)
    x = torch.ones(10**6)
    with mock.patch.object(moving, "move", stall if rank == 1 else real_move):
        dist.all_reduce(x)
"""
COUNT_REBUILDS = """
    from nbdist.group import call_queue
    builds, real_build = [], getattr(call_queue.build_group, "real", call_queue.build_group)
    call_queue.build_group = lambda *arguments: builds.append(1) or real_build(*arguments)
    call_queue.build_group.real = real_build
"""
MORE_THAN_A_LINK_TAKES = """
    channel = world.channels.open("a test", lambda it: it)
    with channel.lock:
        channel.send([1], bytes(5 << 20))
"""
RESOURCES = """
    import gc, psutil
    gc.collect()
    result = [psutil.Process().num_fds(), psutil.Process().num_threads()]
"""


def cut_a_transfer_short(ranks):
    running = ranks.start(CUT_SHORT)
    ranks.wait_until_moving(0)
    ranks[0].call("stop")
    stopped = ending(running[0])
    ranks.run("as_it_ended = x.clone()", [0])
    ranks[1].call("define", "go")
    late = ending(running[1])
    ranks.run("del go", [1])
    return stopped, late


def test_a_transfer_cut_short_is_reported_and_changes_nothing_later(two):
    stopped, late = cut_a_transfer_short(two)

    assert stopped.report.half_written == (
        "x (float32[1000000], in all_reduce at cell 7, line 10)",
    )
    assert "rank 0 (pc0) was stopped" in late.message
    assert two.sums_are_right()
    assert two.run("result = torch.equal(x, as_it_ended)", [0]) == [True]


def test_only_a_cut_transfer_rebuilds_gloo_and_needs_no_notebook_for_it(rank_pool):
    ranks = Ranks(rank_pool.take(2), "gloo")
    ranks.run(COUNT_REBUILDS)
    ranks.take_the_store_away()

    for mistake in ("1 / rank", "x = x[rank:]", "dist.recv(x, 1 - rank)"):
        ranks.attempt(f"x = torch.ones(10**5); {mistake}; dist.all_reduce(x)")
        assert ranks.sums_are_right()
    after_mistakes = ranks.run("result = len(builds)")
    cut_a_transfer_short(ranks)

    assert ranks.sums_are_right() and ranks.sums_are_right()
    assert (after_mistakes, ranks.run("result = len(builds)")) == ([0, 0], [1, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, a stuck Gloo group is kept")
def test_faults_leak_no_descriptors_or_threads(two):
    def after_faults(count):
        for _ in range(count):
            cut_a_transfer_short(two)
            two.attempt("1 / rank; dist.barrier(async_op=True).wait()")
            assert two.sums_are_right()
        return two.run(RESOURCES)

    for before, after in zip(after_faults(1), after_faults(8), strict=True):
        assert all(now <= then + 4 for then, now in zip(before, after, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
def test_many_pending_sends_share_a_few_threads_and_descriptors(two):
    before = two.run(RESOURCES)

    during = two.run("""
        from unittest import mock
        xs = [torch.full((25_000,), float(index * (1 - rank))) for index in range(200)]
        with mock.patch.object(world.mesh, "has_room", lambda rank: False):  # A very slow link.
            works = [dist.irecv(x, 0) if rank else dist.isend(x, 1) for x in xs]
            dist.barrier()
            dist.barrier()
            result = [psutil.Process().num_fds(), psutil.Process().num_threads()]
        for work in works:
            work.wait()
        assert [x.unique().item() for x in xs] == list(range(200))
    """)

    for then, now in zip(before, during, strict=True):
        assert now[0] <= then[0] + 8 and now[1] <= then[1] + 4


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
def test_more_subgroups_take_no_more_threads_or_descriptors(rank_pool):
    ranks = Ranks(rank_pool.take(2), "gloo")
    ranks.run("groups = []")

    def after_more(count):
        ranks.run(f"""
            groups += [dist.new_group() for _ in range({count})]
            for group in groups:
                x = torch.ones(10**5)
                dist.all_reduce(x, group=group)
                assert x.unique().item() == 2
        """)
        return ranks.run(RESOURCES)

    for before, after in zip(after_more(8), after_more(30), strict=True):
        assert all(now <= then + 4 for then, now in zip(before, after, strict=True))
    assert ranks.sums_are_right()


def test_a_killed_rank_is_noticed_and_replaced(rank_pool, transport):
    spare = rank_pool.take(4)[3]
    ranks = Ranks(rank_pool.take(3), transport)
    ranks.run("with_1, without_1 = dist.new_group([0, 1]), dist.new_group([0, 2])")
    running = ranks.start(CUT_SHORT)
    ranks.wait_until_moving(0)

    ranks[1].end()

    for survivor in (0, 2):
        assert ending(running[survivor]).report.released_by == (1,)
        assert wait_for(lambda: ranks[survivor].call("lost_peers"), "the loss") == [1]  # noqa: B023
    assert ranks.connect() == [[], []]
    ranks.form()
    in_subgroup = "x = torch.ones(10**5); dist.all_reduce(x, group={}); result = x[0].item()"
    assert ranks.run(in_subgroup.format("without_1"), [0, 2]) == [2, 2]
    assert "rank 1 (pc1) has died" in ranks.attempt("dist.recv(x, 1)", [0])[0].message
    ranks.run(MORE_THAN_A_LINK_TAKES, [0])

    ranks.replace(1, spare)

    assert ranks.sums_are_right()
    for end in ranks.attempt("dist.recv(torch.ones(1), 1 - rank)", [0, 1]):
        assert "wait for each other" in end.message
    assert ranks.everywhere("lost_peers") == [[], [], []]
    assert ranks.run(in_subgroup.format("without_1"), [0, 2]) == [2, 2]
    assert "Create it again" in ranks.attempt("dist.barrier(with_1)", [0])[0].message
    assert ranks.run(in_subgroup.format("dist.new_group([0, 1, 2])")) == [3, 3, 3]


def test_a_reported_death_releases_the_waiting_ranks(two):
    waiting, busy = two.start("""
        while rank == 1 and "go" not in globals():
            time.sleep(0.01)
        if rank == 0:
            dist.barrier()
    """)
    two.wait_until_blocked(0)

    two[0].call("peer_died", 1, "exit status 139")

    assert "rank 1 (pc1) is gone (exit status 139)" in ending(waiting).message
    two[1].call("define", "go")
    assert not ending(busy).error


def test_forming_again_does_not_disturb_a_running_cell(two):
    running = two.start("""
        stop = torch.zeros(10**5)
        while not stop[0]:
            stop.fill_("go" in globals())
            dist.all_reduce(stop)
    """)

    for _ in range(3):
        two.connect()
        two.form()
    two[0].call("define", "go")

    assert [ending(future).traceback for future in running] == ["", ""]


def test_closing_undoes_every_change_to_torch(two):
    results = two.run("""
        from torch.distributed import distributed_c10d as c10d
        from torch.nn.parallel import DistributedDataParallel as DDP
        world.close()
        changed = [dist.init_process_group, c10d._new_process_group_helper, DDP._ddp_init_helper]
        ours = ["nbdist" in function.__globals__["__name__"] for function in changed]
        result = [dist.is_initialized(), *ours]
    """)

    assert results == [[False] * 4] * 2


def test_plain_is_torchs_own_group_and_survives_a_destroy(rank_pool):
    ranks = Ranks(rank_pool.take(2), "gloo", plain=True)
    in_subgroup = "x = torch.ones(1); dist.all_reduce(x, group=dist.new_group()); result = x.item()"

    assert ranks.run("result = type(dist.group.WORLD) is dist.ProcessGroup") == [True, True]
    for _ in range(2):
        assert ranks.run(in_subgroup + "; dist.monitored_barrier()") == [2, 2]
        ranks.run("dist.destroy_process_group()")
    ranks.form()
    assert ranks.sums_are_right()


def test_nccl_is_refused_plainly_without_a_gpu(rank_pool):
    ranks = Ranks(rank_pool.take(1), None)

    with pytest.raises(RuntimeError, match=r"Rank 0 \(pc0\) cannot use nccl: .*NCCL"):
        ranks[0].call("form", "nccl", "first", True)
