"""What a LightningModule's step changes is repeated on all ranks, or named."""

from types import SimpleNamespace

import numpy
import pytest
import torch

from nbdist.features.together.accumulation import lightning_effects

pytestmark = pytest.mark.slow  # torchmetrics takes seconds to import.


def test_counters_of_every_kind_are_named(monkeypatch):
    said, module = [], torch.nn.Module()
    monkeypatch.setattr(lightning_effects, "say", said.append)
    module.confusion, module.meter = numpy.zeros((2, 2)), SimpleNamespace(total=0)
    module.untouched = SimpleNamespace(total=0)
    module.register_buffer("count", torch.zeros(()))

    with lightning_effects.recording(module):
        module.confusion[0, 1] += 1
        module.meter.total += 1
        module.count += 1

    assert [it.split("`")[1] for it in said] == ["self.confusion", "self.count", "self.meter"]


def test_a_metric_that_each_step_resets_does_not_pile_up():
    from torchmetrics import SumMetric

    module, sums = torch.nn.Module(), []
    module.total = SumMetric()
    for value in (1.0, 2.0):
        with lightning_effects.recording(module) as effects:
            module.total.update(value)
            sums.append(float(module.total.compute()))
            module.total.reset()
        effects.replay(module)

    assert sums == [1, 2]
