"""DDP communication hooks whose callbacks start collectives of their own."""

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
