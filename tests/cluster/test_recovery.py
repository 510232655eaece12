"""Recovery as the notebook's user sees it."""

import pytest

BUILD = """
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
model = torch.nn.parallel.DistributedDataParallel(net)
def gradient():
    model.zero_grad()
    model(torch.full((1, 4), rank + 1.0)).sum().backward()
    return net[1].weight.grad.tolist()
"""
ALL_AGREE = """
everyone = [None] * world_size
for _ in range(3):
    dist.all_gather_object(everyone, gradient())
    assert everyone[0] == everyone[1]
"""


def test_a_typo_after_freezing_a_layer_costs_one_cell(local):
    local.on_ranks(BUILD + "gradient(); net[0].requires_grad_(False)")

    assert "ZeroDivisionError" in local.fail("%%distributed\n1 / 0")
    local.on_ranks(ALL_AGREE)
    assert "ZeroDivisionError" in local.fail("%%distributed\n1 / rank; gradient()")
    local.on_ranks(ALL_AGREE + "del net, model")


def test_a_recovery_that_fails_says_so(local):
    local.on_ranks(BUILD + "if rank == 1: kept, model.reducer = model.reducer, object()")

    text = local.fail("%%distributed\n1 / (1 - rank); gradient()")

    assert "rank 1" in text.splitlines()[-1] and "`model`" in text and "pip install" in text
    local.on_ranks("if rank == 1: model.reducer = kept")
    local.on_ranks(ALL_AGREE + "del net, model")


def test_the_starting_names_return_after_a_reset(local):
    local.on_ranks("mine = 1\n%reset -f\ndist.barrier()")

    cell = local.on_ranks("print('mine' in dir(), world_size, torch.ones(1, device=device))")

    assert "False 2 tensor([1.])" in cell.text


@pytest.mark.slow
def test_a_restarted_rank_shares_the_default_store(notebook):
    store = "dist.distributed_c10d._get_default_store()"
    notebook.run("%dist_init -n 2 --device cpu")
    notebook.on_ranks(
        f"dist.destroy_process_group(); dist.init_process_group(); {store}.add('n', 1)"
    )

    for rank in (1, 0):
        notebook.run(f"%dist_restart --ranks {rank}")
        cell = notebook.on_ranks(f"{store}.add('n', 1); dist.barrier(); print({store}.get('n'))")

    assert "b'6'" in cell.text and len(cell.lines) <= 2
