"""Callbacks of futures that start collectives of their own, in DDP's hooks and elsewhere."""

import pytest

TRAIN = """
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
    from torch.nn.parallel import DistributedDataParallel as DDP
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64) for _ in range(6)]
    model = DDP(torch.nn.Sequential(*layers), bucket_cap_mb=0.01)
    def in_two_halves(state, bucket):
        first, second = bucket.buffer().div_(2).tensor_split(2)
        def then(future):
            time.sleep(0.003 * ((bucket.index() + rank) % 2))  # The ranks' timing differs.
            dist.all_reduce(second)
            return bucket.buffer()
        return dist.all_reduce(first, async_op=True).get_future().then(then)
    model.register_comm_hook({hook})
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    x = torch.randn(2, 8, 64)
    for _ in range(8):
        optimizer.zero_grad()
        loss = (model(x[rank]) - 1).square().mean()
        loss.backward()
        losses.append(loss.item())
        {step}
"""


def test_power_sgd_trains_with_several_buckets(two):
    hook = "powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook"
    two.run(TRAIN.format(hook=hook, step="optimizer.step()"))

    first, second = two.run("""
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        result = [losses[-1] < losses[2], weights.tolist()]
    """)

    assert first == second and first[0]


def test_a_hooks_callbacks_pair_bucket_by_bucket(two):
    two.run(TRAIN.format(hook="None, in_two_halves", step=""))

    two.run("""
        loss = (model.module(x) - 1).square().mean()
        expected = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close([at.grad for at in model.parameters()], list(expected))
    """)


def test_torchs_default_hooks_do_not_hold_the_backward_pass_up(two):
    hook = "None, powerSGD_hook.default.fp16_compress_hook"
    two.run(TRAIN.format(hook=hook, step=""))

    two.run("""
        loss = model(x[rank]).sum()
        if rank == 0:  # Rank 1 begins only once rank 0 is past its first buckets.
            layers[0].weight.register_hook(lambda _: dist.send(torch.ones(1), 1))
        else:
            dist.recv(torch.ones(1), 0)
        loss.backward()
    """)


RACE = """
    import threading
    mine, theirs, errors = torch.ones(1), torch.full((1,), 100.0), []
    first_is_done = threading.Event()
    def add(tensor, goes_first):
        if not goes_first:
            first_is_done.wait()
        try:
            dist.all_reduce(tensor)
        except RuntimeError as error:
            errors.append(str(error))
        first_is_done.set()
    def later(tensor, goes_first):
        # The future is still pending on rank 0 when it gets its callback, and done on rank 1.
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if rank == 1:
            future.wait()
        future = {future}.then(lambda _: add(tensor, goes_first))
        if rank == 0:
            dist.send(torch.ones(1), 1)
        return future
"""
FUTURES = ["future", "future.then(lambda _: None)", "torch.futures.collect_all([future])"]


@pytest.mark.parametrize("future", FUTURES)
def test_a_callbacks_collective_never_pairs_with_the_cells_own(two, future):
    two.run(RACE.format(future=future))

    results = two.run("""
        pending = later(theirs, goes_first=rank == 1)
        add(mine, goes_first=rank == 0)
        pending.wait()
        result = [mine.item(), theirs.item(), ["same callback" in error for error in errors]]
    """)

    assert results == [[1, 100, [True, True]]] * 2
    assert two.sums_are_right()


@pytest.mark.parametrize("future", FUTURES)
def test_a_callback_pairs_with_itself_whichever_thread_runs_it(two, future):
    two.run(RACE.format(future=future))

    assert two.run("later(theirs, True).wait(); result = theirs.item()") == [200, 200]


def test_one_callback_of_two_futures_never_pairs_across_them(two):
    two.run(RACE.format(future="future"))

    results = two.run("""
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        for work, tensor in list(zip(works, [mine, theirs]))[:: 1 if rank else -1]:
            work.get_future().then(lambda _: add(tensor, True)).wait()
        result = [mine.item(), theirs.item(), len(errors)]
    """)

    assert results == [[1, 100, 2]] * 2
