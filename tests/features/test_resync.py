"""`%dist_resync` on ranks that lack the names. Growing a cluster tests it on a training model."""

import pytest

ON_RANK_1 = """
from torch import nn
class Doubler(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
doubler = Doubler().to(device)
stepper = torch.optim.SGD(doubler.parameters(), lr=0.5)
aliases = doubler.state_dict()
def whoami():
    return rank, helper()
def helper():
    return nn.Tanh.__name__
share = torch.utils.data.DistributedSampler(range(4))
"""
NAMES = "Doubler doubler stepper aliases whoami helper share".split()  # noqa: SIM905


@pytest.fixture
def uneven(local):
    local.on_ranks(ON_RANK_1, "--ranks 1")
    yield local
    local.on_ranks(f"for name in {NAMES}: globals().pop(name, None)")


def test_copies_are_tied_into_the_rank_that_gets_them(uneven):
    assert "rank 1's" in uneven.run("%dist_resync aliases doubler whoami").text
    uneven.run("%dist_resync stepper")

    cell = uneven.on_ranks(
        "print(whoami()); weight = doubler.conv.weight\n"
        "assert stepper.param_groups[0]['params'][0] is weight\n"
        "assert aliases['conv.weight'].equal(weight)\n"
        "print(weight.stride(), weight.sum().item())"
    )

    assert cell.lines[:2] == ["[rank 0] (0, 'Tanh')", "[rank 1] (1, 'Tanh')"]
    assert cell.lines[2].startswith("[ranks 0-1] (8, 1, 4, 2)")


def test_weights_outside_a_module_are_copied_and_stay_their_optimizers(local):
    local.on_ranks(
        "slope, offsets = torch.ones(1).requires_grad_(), [torch.ones(1).requires_grad_()]\n"
        "descent = torch.optim.SGD([slope, *offsets], lr=0.5)",
        "--ranks 1",
    )
    local.run("%dist_resync slope offsets descent")
    local.on_ranks("del descent; offsets[0].data.zero_()", "--ranks 0")
    local.run("%dist_resync descent")
    local.run("%dist_resync offsets --from 1")

    cell = local.on_ranks(
        "(slope + offsets[0]).backward(); descent.step(); print(slope.item(), offsets[0].item())\n"
        "del slope, offsets, descent"
    )

    assert cell.lines == ["[ranks 0-1] 0.5 0.5"]


def test_an_optimizer_is_tied_to_its_model_and_not_to_what_a_loop_left_behind(local):
    local.on_ranks(
        "stack = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))\n"
        "layer = stack[rank]; p = layer.bias\n"
        "if rank == 1: climber = torch.optim.SGD(stack.parameters())"
    )
    local.run("%dist_resync climber")

    cell = local.on_ranks(
        "print([*map(id, climber.param_groups[0]['params'])] == [*map(id, stack.parameters())])\n"
        "del stack, layer, p, climber"
    )

    assert cell.lines == ["[ranks 0-1] True"]


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        ("stepper", "tied to `doubler`"),
        ("doubler share", "differs from rank to rank"),
        ("doubler --from 0", "use --from 1"),
        ("dubbler", "on any rank"),
        ("rank", "its own `rank`"),
    ],
)
def test_a_copy_that_would_be_wrong_is_refused_whole(uneven, names, advice):
    assert advice in uneven.fail(f"%dist_resync {names}")
    assert uneven.on_ranks("'doubler' in globals()", "--ranks 0").text == "[rank 0] False"


@pytest.mark.slow
def test_a_copy_lands_on_each_ranks_own_card(two_cards):
    two_cards.on_ranks(
        "wrapped = torch.nn.parallel.DistributedDataParallel(\n"
        "    torch.nn.Linear(2, 2).to(device), device_ids=[gpu_id])\n"
        "if rank == 1: del wrapped"
    )
    two_cards.run("%dist_resync wrapped")

    cell = two_cards.on_ranks(
        "wrapped(torch.full((2,), rank + 1.0)).sum().backward()\n"
        "grad = wrapped.module.weight.grad; print(grad.device, grad[0, 0].item()); del wrapped"
    )

    assert cell.lines == ["[rank 0] cuda:0 1.5", "[rank 1] cuda:1 1.5"]


QUANTIZED = """
import bitsandbytes as bnb
def quantized(kind='nf4'):
    torch.manual_seed(rank)
    four = [bnb.nn.Linear4bit(64, 64, quant_type=kind, compress_statistics=it) for it in (0, 1)]
    layers = torch.nn.Sequential(*four, bnb.nn.Linear8bitLt(64, 4, has_fp16_weights=False))
    for weight in layers.parameters():
        weight.data.mul_(1 + 9 * rank)
    return layers.to('cpu')
def answer():
    return small(torch.arange(128.0).view(2, 64).sin()).tolist()
"""


@pytest.mark.parametrize("on_rank_1", ["pass", "answer()", "del small"])
def test_a_quantized_model_gives_the_sources_outputs(local, on_rank_1):
    local.on_ranks(
        f"{QUANTIZED}small = quantized()\n"
        f"if rank == 0: expected = answer()\nif rank == 1: {on_rank_1}"
    )

    local.run("%dist_resync small expected")

    cell = local.on_ranks("print(answer() == expected, type(small[0].weight).__name__)")
    assert cell.lines[-1] == "[ranks 0-1] True Params4bit"


def test_a_model_that_is_quantized_another_way_is_refused(local):
    local.on_ranks(f"{QUANTIZED}small = quantized(['nf4', 'fp4'][rank])")

    assert "nothing was copied" in local.fail("%dist_resync small")
