"""What may happen to one rank while gradients are on their way."""

import signal
from types import SimpleNamespace

import pytest
import torch
from torch.utils.hooks import RemovableHandle

from nbdist.features.together.accumulation.gradients import GradientSum
from nbdist.features.together.accumulation.messages import Addend
from nbdist.features.together.accumulation.pieces import PieceSums


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.Tensor, "register_post_accumulate_grad_hook"), (RemovableHandle, "remove")],
)
def test_stop_leaves_no_hook_for_which_the_next_training_would_be_refused(
    monkeypatch, request, owner, name
):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    original, calls = getattr(owner, name), []

    def stopped_at_the_second_call(*arguments):
        calls.append(name)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(owner, name, stopped_at_the_second_call)
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    gradients = GradientSum(SimpleNamespace(rank=0, members=[0, 1]), compress=False)
    gradients.begin(weights)
    gradients.assign([1])

    with pytest.raises(KeyboardInterrupt):
        gradients.send_early()
        gradients.remove_hooks()
    gradients.discard()

    assert not any(it._post_accumulate_grad_hooks for it in weights)


def test_a_piece_that_arrives_under_inference_mode_can_be_added_to():
    """A rank reads its messages in any collective, such as one in a loop's own validation."""
    arrived, addend, data = PieceSums(), Addend(0, 0, 2, "uint8"), bytes([1, 2])
    with torch.inference_mode():
        arrived.add(1, addend, data)
    arrived.add(2, addend, data)
    assert arrived.sums[range(2), "uint8"].tolist() == [2, 4]
