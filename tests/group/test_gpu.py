"""`pytest -m gpu`: on a real device, which all ranks share, or else on simulated CUDA."""

import pytest
import torch

from tests.group import conformance
from tests.group.harness import Ranks
from tests.group.training import TOLERANCES

REAL_CUDA = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(120)]

needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
IMPORT = "from tests.group.training import *\n"


@pytest.fixture(params=["cuda", pytest.param("mps", marks=needs_mps)])
def device(request):
    return request.param


@pytest.fixture
def device_pool(request, device):
    return request.getfixturevalue("cuda_pool" if device == "cuda" else "rank_pool")


@pytest.fixture
def two(cuda_pool, transport):
    return Ranks(cuda_pool.take(2), transport)


@pytest.fixture
def pair(cuda_pool):
    """For what does not depend on the transport."""
    return Ranks(cuda_pool.take(2), "gloo")


def test_every_operation_on_the_device(device_pool, device, transport):
    passed = Ranks(device_pool.take(3), transport).run(
        f"from tests.group.conformance import run\nresult = run(range(8), {device!r})"
    )

    assert passed == [8 * len(conformance.CHECKS)] * 3


def test_one_rank_on_the_device_and_one_on_the_cpu_train_one_model(device_pool, device, transport):
    differences = Ranks(device_pool.take(2), transport).run(
        IMPORT + f"result = train('plain', {device!r} if rank else 'cpu')"
    )

    assert max(differences) < 1e-2


@pytest.mark.parametrize("style", [at for at in TOLERANCES if REAL_CUDA or at != "sparse"])
def test_training_on_cuda(two, style):
    differences = two.run(IMPORT + f"result = train({style!r}, 'cuda')")

    assert max(differences) < 10 * min(TOLERANCES[style], 0.02)


@pytest.mark.parametrize("style", ["plain", "hook", "views", "fsdp"])
def test_training_inside_a_side_stream(pair, style):
    differences = pair.run(
        IMPORT + f"with torch.cuda.stream(torch.cuda.Stream()): result = train({style!r}, 'cuda')"
    )

    assert max(differences) < 10 * TOLERANCES[style]


def test_copies_follow_the_callers_stream(two):
    results = two.run("""
        x = torch.zeros(10**6, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            x += rank + 1
            work = dist.all_reduce(x, async_op=True)
        work.wait()
        result = x.unique().tolist()
    """)

    assert results == [[3], [3]]


def test_sends_and_functional_collectives_in_a_subgroup_follow_the_callers_stream(two):
    results = two.run("""
        import torch.distributed._functional_collectives as functional
        group = dist.new_group([0, 1])
        with torch.cuda.stream(torch.cuda.Stream()), torch.device("cuda"):
            mine, theirs = torch.zeros(100_000), torch.zeros(100_000)
            torch.cuda._sleep(10**8)
            mine += rank + 1
            for work in [dist.isend(mine, 1 - rank, group), dist.irecv(theirs, 1 - rank, group)]:
                work.wait()
            total = functional.all_reduce(mine * 10, "sum", group)
            result = (total + theirs).unique().tolist()
    """)

    assert results == [[32], [31]]


def test_a_factor_on_the_card_is_read_in_the_callers_stream(pair):
    results = pair.run("""
        with torch.cuda.stream(torch.cuda.Stream()):
            x, factor = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")
            torch.cuda._sleep(10**8)
            factor += 2
            x.cpu()
            torch.cuda._sleep(10**8)
            factor += 1
            dist.all_reduce(x, dist._make_nccl_premul_sum(factor), async_op=True).wait()
            result = x.item()
    """)

    assert results == [6, 6]


@pytest.mark.parametrize("late", [0, 1])  # Whose callback is added before its call is done.
def test_whoever_waits_for_a_callback_gets_what_it_queued(pair, late):
    results = pair.run(f"""
        def doubled(future):
            torch.cuda._sleep(10**8)
            return future.value()[0].mul_(2)
        if rank != {late}:
            dist.recv(torch.ones(1), {late})
        work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        if rank != {late}:
            work.wait()
        future = work.get_future().then(doubled)
        if rank == {late}:
            dist.send(torch.ones(1), 1 - rank)
        with torch.cuda.stream(torch.cuda.Stream()):
            result = future.wait().item()
    """)

    assert results == [4, 4]


def test_the_float16_hook_inside_a_side_stream_averages(pair):
    gradients = pair.run("""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        with torch.cuda.stream(torch.cuda.Stream()):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
            model.register_comm_hook(None, fp16_compress_hook)
            model(torch.full((1,), rank + 1.0, device="cuda")).sum().backward()
            result = model.module.weight.grad.item()
    """)

    assert gradients == [1.5, 1.5]


def test_ddp_pairs_while_the_cells_thread_runs_a_hook_on_a_cpu_tensor(pair):
    gradients = pair.run("""
        import threading
        from datetime import timedelta
        in_hook, reduced = threading.Event(), threading.Event()
        def hold_the_cells_thread(_):
            in_hook.set()
            assert reduced.wait(20)
        def hold_the_cards_thread(_):
            assert in_hook.wait(20)
        def average(_, bucket):
            work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
            reduced.set()
            assert work.wait(timedelta(seconds=20))
            return work.get_future().then(lambda done: done.value()[0])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        model.register_comm_hook(None, average)
        output = model(torch.full((1,), rank + 1.0, device="cuda")).sum()
        on_cpu = torch.ones((), requires_grad=True)
        if rank == 0:
            on_cpu.register_hook(hold_the_cells_thread)
            output.register_hook(hold_the_cards_thread)
        torch.autograd.backward([output, on_cpu * 2])
        result = model.module.weight.grad.item()
    """)

    assert gradients == [1.5, 1.5]


def test_a_threads_backward_pass_is_not_the_cells_while_the_cell_runs_one_too(pair):
    totals = pair.run("""
        import threading
        from datetime import timedelta
        total, in_hook = torch.ones(1, device="cuda"), threading.Event()
        def add_up(_):
            dist.all_reduce(total, async_op=True).wait(timedelta(seconds=20))
        def backward():
            in_hook.wait(20)
            on_card = torch.ones((), device="cuda", requires_grad=True)
            on_card.register_hook(add_up)
            (on_card * 2).backward()
        def run_the_thread(_=None):
            in_hook.set()
            thread.join()
        thread = threading.Thread(target=backward)
        thread.start()
        on_cpu = torch.ones((), requires_grad=True)
        on_cpu.register_hook(run_the_thread)
        on_cpu.backward() if rank == 0 else run_the_thread()
        result = total.item()
    """)

    assert totals == [2, 2]


@pytest.mark.parametrize("failing_step", [0, 1, 3])  # Buckets are reordered in step 1.
@pytest.mark.parametrize("style", ["plain", "unused", "static", "views", "hook", "no_sync"])
def test_a_backward_pass_on_cuda_is_released_and_trains_on(pair, style, failing_step):
    pair.run(IMPORT + f"training = Training({style!r}, 'cuda'); model = training.model")

    released, _ = pair.attempt(f"""
        for step in range(5):
            training.step(step, lambda: 1 / ((step, rank) != ({failing_step}, 1)))
    """)
    pair.everywhere("recover")
    differences = pair.run(
        "for step in range(4): training.step(step)\nresult = training.difference()"
    )

    assert released.report.released_by == (1,)
    assert max(differences) < 10 * TOLERANCES[style]


def test_stop_frees_a_backward_pass_on_cuda(two):
    two.run(IMPORT + "training = Training('plain', 'cuda')")
    from_rank_1 = "lambda: rank == 1 and [time.sleep(0.01) for _ in range(10**5)]"
    running = two.start(f"training.step(0, {from_rank_1})")
    while two.wait_until_blocked(0)["operation"] != "all_reduce":
        pass

    two.everywhere("stop")

    assert all(future.result(60)["error"] for future in running)
    two.everywhere("recover")
    assert max(two.run("training.step(0); result = training.difference()")) < 1e-3


def test_a_backward_pass_on_cuda_that_waits_for_a_recv_is_a_deadlock(two):
    two.run(IMPORT + "training = Training('plain', 'cuda')")

    endings = two.attempt("training.step(0, lambda: rank == 1 and dist.recv(torch.ones(1), 0))")

    assert [end.error for end in endings] == ["Deadlock"] * 2
