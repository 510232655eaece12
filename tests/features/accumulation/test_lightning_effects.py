"""What a LightningModule's step gives to a metric is repeated on all ranks."""

import pytest
import torch

from nbdist.features.together.accumulation import lightning_effects

pytestmark = pytest.mark.slow  # torchmetrics takes seconds to import.


def test_a_metric_that_each_step_resets_does_not_pile_up():
    from torchmetrics import SumMetric

    module, sums = torch.nn.Module(), []
    module.total = SumMetric()
    attributes = lightning_effects.watch(module)
    for value in (1.0, 2.0):
        with lightning_effects.recording(module, attributes) as effects:
            module.total.update(value)
            sums.append(float(module.total.compute()))
            module.total.reset()
        effects.replay(module, attributes)

    assert sums == [1, 2]
