"""Windows builds of torch, under Wine. Their Gloo notices no dead peer and cannot be fenced."""

import pytest

from nbdist.machine.torch_versions import NEWEST, OLDEST, PINNED
from tests.group import conformance
from tests.group.harness import Pool, Ranks, ending
from tests.group.recovering import train_through_faults
from tests.group.test_healing import CUT_SHORT, cut_a_transfer_short
from tests.support.windows import windows_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # The first use builds a Python.

TRAIN = "from tests.group.training import train; result = train()"

# For what reaches into torch's private parts, or depends on its Gloo.
on_each_torch = pytest.mark.parametrize("pcs", [NEWEST, PINNED, OLDEST], indirect=True)


@pytest.fixture(scope="module")
def pools(windows_pool):
    """By torch's version."""
    others = {version: Pool(windows_python(version)) for version in (NEWEST, OLDEST)}
    yield others | {PINNED: windows_pool}
    for pool in others.values():
        pool.close()


@pytest.fixture
def pcs(request, pools):
    return Ranks(pools[getattr(request, "param", PINNED)].take(2), "gloo")


@on_each_torch
def test_every_operation_on_windows_gloo(pcs):
    passed = pcs.run("from tests.group.conformance import run; result = run(range(4))")

    assert passed == [4 * len(conformance.CHECKS)] * 2


@on_each_torch
@pytest.mark.parametrize("style", ["frozen", "fsdp"])
def test_gradients_are_right_after_random_faults_on_windows_gloo(pcs, style):
    # On this torch, the collector can wipe a live DTensor: see docs/faults.md.
    pcs.run(f"import gc\nif torch.__version__.startswith({OLDEST!r}): gc.disable()")
    try:
        assert train_through_faults(pcs, style, seed=0) >= 4
    finally:
        pcs.run("gc.enable()")


@on_each_torch
def test_ddp_trains_and_recovers_on_windows_gloo(pcs):
    pcs.run("from tests.group.training import Training; training = Training()")

    released, _ = pcs.attempt("training.step(0); training.step(1, lambda: 1 / (1 - rank))")
    pcs.everywhere("recover")

    assert released.report.released_by == (1,)
    assert max(pcs.run("training.step(1); result = training.difference()")) < 1e-4


@on_each_torch
def test_functional_collectives_on_windows_gloo(pcs):
    results = pcs.run("""
        import torch.distributed._functional_collectives as functional
        group, mine = dist.new_group([0, 1]), torch.tensor([rank, rank + 10.0])
        result = [
            functional.all_gather_tensor(mine, 0, group).tolist(),
            functional.reduce_scatter_tensor(mine, "sum", 0, group).tolist(),
            functional.all_to_all_single(mine, None, None, group).tolist(),
        ]
    """)

    assert results[0] == [[0, 10, 1, 11], [1], [0, 1]]


@pytest.mark.parametrize("pcs", [NEWEST], indirect=True)
def test_gather_single_of_the_newest_torch(pcs):
    results = pcs.run("""
        mine, result = torch.tensor([[rank, rank + 10]]), []
        for shape in [(4,), (2, 2), (2, 1, 2)]:
            everyone = torch.zeros(shape, dtype=torch.int64) if rank else None
            dist.gather_single(mine, everyone, dst=1)
            result += [everyone.flatten().tolist()] if rank else []
    """)

    assert results == [[], [[0, 10, 1, 11]] * 3]


@on_each_torch
def test_a_store_opens_without_a_warning(pcs):
    pcs.run("""
        import warnings
        from nbdist.machine.addresses import free_port
        from nbdist.open_servers.tcp_store import OpenStore
        with warnings.catch_warnings(action="error"):
            OpenStore("127.0.0.1", free_port("127.0.0.1")).close()
    """)


def test_mistakes_cost_one_cell_on_windows(pcs):
    mismatch = pcs.attempt("dist.all_reduce(torch.ones(10**5 * (rank + 1)))")
    deadlock = pcs.attempt("dist.recv(torch.ones(1), 1 - rank)")

    assert [end.error for end in mismatch] == ["CollectiveMismatch"] * 2
    assert [end.error for end in deadlock] == ["Deadlock"] * 2
    assert pcs.sums_are_right()


@on_each_torch
def test_stop_in_mid_transfer_on_windows(pcs):
    cut_a_transfer_short(pcs)

    assert pcs.sums_are_right()
    assert pcs.run("result = torch.equal(x, as_it_ended)", [0]) == [True]


def test_linux_trains_with_a_windows_rank_whose_gloo_is_broken(rank_pool):
    pool = Pool(windows_python("2.8.0"))
    try:
        ranks = Ranks([*rank_pool.take(1), *pool.take(1)], "zmq")

        assert "unsupported gloo device" in ranks[1].call("gloo_problem")
        assert max(ranks.run(TRAIN)) < 1e-4
        passed = ranks.run("from tests.group.conformance import run; result = run(range(2))")
        assert passed == [2 * len(conformance.CHECKS)] * 2
    finally:
        pool.close()


def test_gloo_refuses_to_mix_systems_and_zmq_takes_over(rank_pool, windows_pool):
    ranks = Ranks([*rank_pool.take(1), *windows_pool.take(1)], None)

    for attempt in [process.ask("form", "gloo", "mixed") for process in ranks.processes]:
        assert "different systems" in str(attempt.exception(60))
    ranks.transport = "zmq"
    ranks.form()

    assert ranks.sums_are_right()


@on_each_torch
def test_a_killed_rank_releases_its_peer_on_windows(pcs):
    """Last, so that no process has to be started again."""
    running = pcs.start(CUT_SHORT)
    pcs.wait_until_moving(0)

    pcs[1].end()

    assert ending(running[0]).report.released_by == (1,)
    assert pcs[0].call("lost_peers") == [1]
