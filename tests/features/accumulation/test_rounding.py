"""Weights that two systems rounded differently pass for equal, and no others do."""

import pytest
import torch

from nbdist.features.together.accumulation.rounding import differ_by_rounding
from tests.support.accumulation import OWN_LOOP
from tests.support.together import on_each
from tests.support.waiting import START_SECONDS

KINDS = {
    "float32": lambda it: it,
    "bfloat16": lambda it: it.bfloat16(),
    "float16": lambda it: it.half(),
    "an adapter of a bfloat16 model": lambda it: it.bfloat16().float(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_rounding_passes(kind):
    stored, draws = KINDS[kind], torch.Generator().manual_seed(0)
    weight, noise = (0.02 * torch.randn(300, 300, generator=draws) for _ in range(2))

    def with_one(value):
        return weight.index_put((torch.tensor(7), torch.tensor(7)), torch.as_tensor(value))

    rounded = stored(weight + 1e-6 * noise)
    assert not rounded.equal(stored(weight)) and differ_by_rounding(stored(weight), rounded)
    others = {
        "a small step later": weight + 2e-6 * noise.sign(),
        "a little weight decay": weight * 0.999,
        "one changed value": with_one(weight[7, 7] * 1.05),
        "an infinity": with_one(torch.inf),
        "a NaN": with_one(torch.nan),
    }
    for name, other in others.items():
        assert not differ_by_rounding(stored(weight), stored(other)), name
        assert not differ_by_rounding(stored(other), stored(weight)), name


def test_frozen_weights_are_copied_only_if_rounding_explains_them_all(local):
    code = """
build(); model.body.requires_grad_(False); model.head.bias.requires_grad_(False)
model.head.bias.mul_(1 + 2e-7 * rank); model.body[0].weight[0, 0] += {} * rank
model.register_buffer("table", torch.ones(3) + 2e-7 * rank)
before = fingerprint(); train(1)
"""
    local.run(f"%%distributed\n{OWN_LOOP}", START_SECONDS)
    assert "frozen weights differ" in local.fail(f"%%distributed{code.format(1e-4)}")
    assert on_each(local, "fingerprint() == before") == [True, True]
    assert "weights differed" not in local.run(f"%%distributed{code.format(1e-7)}").text
    assert len(set(on_each(local, "fingerprint()"))) == 1
