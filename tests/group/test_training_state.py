"""Comparing and copying a model's training state, and adding a kind of model."""

import copy
import types

import torch

from nbdist.group.models import training_state as state
from nbdist.group.models.registry import Models
from nbdist.group.models.watched_model import ModelWatch
from nbdist.patches import Patches


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def tensors(model, optimizer):
    return state.weights(model) | state.buffers(model) | state.optimizer_state(model, optimizer)


def test_checksums_name_what_differs_and_its_parts_mend_it():
    one, other = trained(), trained()
    model, optimizer = other
    model[0].bias.data[0] += 1
    model[1].running_mean[0] += 1
    optimizer.state[model[0].weight]["exp_avg"][0, 0] += 1

    ours, theirs = (state.tensor_parts(tensors(*it)) for it in (one, other))
    differing = [name for name in ours if ours[name].checksum != theirs[name].checksum]
    for name in differing:
        theirs[name].load(ours[name].dump())

    assert differing == ["0.bias", "1.running_mean", "0.weight (exp_avg)"]
    assert state.checksums(tensors(*one)) == state.checksums(tensors(*other))


def test_an_optimizer_keeps_the_settings_of_its_own_device():
    model, theirs = trained()
    own = torch.optim.Adam(model.parameters(), lr=5, foreach=False)

    state.load_state(own, copy.deepcopy(theirs.state_dict()))

    assert (own.param_groups[0]["lr"], own.param_groups[0]["foreach"]) == (0.001, False)


def test_8_bit_scales_keep_their_name_when_a_step_moves_them():
    layer, scale = torch.nn.Linear(2, 2), torch.ones(2)
    layer.weight.SCB = scale
    before = state.scales(layer)
    layer.weight.SCB, layer.state = None, types.SimpleNamespace(SCB=scale)

    assert before == state.scales(layer) == {"weight.SCB": scale}


def test_another_kind_of_model_is_reported_repaired_and_compared():
    repairs = []

    class PipelineWatch(ModelWatch):
        is_replicated = True

        def state_after_cell(self, model):
            return "cut backward"

        def repair(self, model, drop_gradients):
            repairs.append(drop_gradients)

    with Patches() as patches:
        models, model = Models(patches), torch.nn.Linear(2, 2)
        watch = models.watches[model] = PipelineWatch("", [0, 1], model.parameters())
        watch.note("backward")

        (use,) = models.end_cell()
        recovery = models.recover({"model": model}, {use.key: True})

    assert (use.state, repairs, list(recovery.checksums)) == ("cut backward", [True], ["model"])
