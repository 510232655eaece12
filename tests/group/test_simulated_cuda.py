"""What needs simulated CUDA: two cards, a rank with none, and a look at what the driver saw."""

import pytest

from tests.group import conformance
from tests.group.harness import Ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

IMPORT = "from tests.group.training import *\n"
TOUCHED = "result = torch.cuda.simulated.touched_cards()"
MIB = 1 << 20


@pytest.fixture
def apart(two_card_pool, transport):
    """Two ranks, each on its own card."""
    return Ranks(two_card_pool.take(2), transport)


def test_a_missing_wait_gives_a_wrong_number(one_card_pool):
    (seen,) = Ranks(one_card_pool.take(1), "zmq").run("""
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            x = torch.ones(1, device=device) + 1
        early = x.isnan().item()
        torch.cuda.current_stream().wait_stream(side)
        result = [early, x.item()]
    """)

    assert seen == [True, 2]


def test_every_operation_keeps_to_the_ranks_card(apart):
    passed = apart.run("from tests.group.conformance import run\nresult = run(range(8), device)")

    assert passed == [8 * len(conformance.CHECKS)] * 2
    assert apart.run(TOUCHED) == [[0], [1]]


@pytest.mark.parametrize("style", ["plain", "unused", "hook", "fsdp"])
def test_training_keeps_to_the_ranks_card(apart, style):
    differences = apart.run(IMPORT + f"result = train({style!r}, device)")

    assert max(differences) < 1e-2
    assert apart.run(TOUCHED) == [[0], [1]]


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_callback_has_its_callers_card(apart, where):
    cards = apart.run(f"""
        if rank == 0:
            dist.recv(torch.ones(1), 1)
        work = dist.all_reduce(torch.ones(1, device={where!r}), async_op=True)
        future = work.get_future().then(lambda _: torch.ones(1, device="cuda").device.index)
        if rank == 1:
            dist.send(torch.ones(1), 0)
        result = future.wait()
    """)

    assert cards == [0, 1]
    assert apart.run(TOUCHED) == [[0], [1]]


def test_the_way_home_of_a_sparse_result_follows_the_callers_stream(two_card_pool):
    """With a dense tensor, because the simulation has no sparse ones."""
    results = Ranks(two_card_pool.take(2), "zmq").run("""
        from concurrent.futures import ThreadPoolExecutor
        from nbdist.group.transport.staging import HostBuffers, Staging
        with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor() as worker:
            x = torch.zeros(1, device=device)
            worker.submit(Staging(HostBuffers(), [x]).write_sparse, x, torch.ones(1)).result()
            result = [x.item(), torch.cuda.simulated.touched_cards()]
    """)

    assert results == [[1, [0]], [1, [1]]]


def test_a_notebooks_ranks_keep_to_their_cards(two_cards):
    two_cards.on_ranks(
        "import nbdist\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())\n"
        "x = torch.full((2,), rank + 1.0, device='cuda')\n"
        "model(x).sum().backward()\n"
        "dist.all_reduce(x, async_op=True).wait()\n"
        "nbdist.save(model.state_dict(), f'card{rank}.pt'); nbdist.log(loss=x.sum()); x",
        "--show",
    )
    two_cards.fail("%%distributed\nloss = model(x).sum(); 1 / rank; loss.backward()")
    for line in ("%dist_resync model", "%dist_status --stacks", "%dist_pull x", "%dist_push x"):
        two_cards.run(line)

    cell = two_cards.on_ranks("print(device, torch.cuda.simulated.touched_cards())")

    assert "cuda:0 [0]" in cell.text and "cuda:1 [1]" in cell.text


@pytest.mark.parametrize("plain", [False, True])
def test_a_device_mesh_where_only_some_ranks_have_cuda(rank_pool, one_card_pool, plain):
    ranks = Ranks([*rank_pool.take(1), *one_card_pool.take(1)], "gloo", plain)

    totals = ranks.run("""
        from datetime import timedelta
        from torch.distributed.device_mesh import init_device_mesh
        x = torch.ones(1)
        groups = [init_device_mesh(kind, (2,)).get_group() for kind in ("cpu", device.type)]
        for group in (*groups, dist.new_group()):
            dist.all_reduce(x, group=group, async_op=True).wait(timedelta(seconds=20))
        result = x.item()
    """)

    assert totals == [8, 8]


def test_fsdp_where_only_some_ranks_have_cuda(rank_pool, one_card_pool):
    ranks = Ranks([*rank_pool.take(1), *one_card_pool.take(1)], "gloo")

    assert max(ranks.run(IMPORT + "result = train('fsdp', device)")) < 1e-4


def test_pinned_memory_is_bounded_however_large_or_many_the_tensors(one_card_pool):
    ranks = Ranks(one_card_pool.take(2), "gloo")

    results = ranks.run(f"""
        huge = torch.full((257 * {MIB},), rank + 1, dtype=torch.uint8, device=device)
        dist.broadcast(huge, 1)
        ends = [huge[0].item(), huge[-1].item()]
        pieces = list(huge.split(17 * {MIB}))[:9]
        post = dist.isend if rank else dist.irecv
        for work in [post(piece.fill_(rank * 7), 1 - rank) for piece in pieces]:
            work.wait()
        result = [*ends, pieces[-1][-1].item(), torch.cuda.simulated.pinned_bytes()]
        del huge, pieces, work
    """)

    for *values, pinned in results:
        assert values == [2, 2, 7]
        assert 32 * MIB <= pinned <= 256 * MIB
