import pytest

from nbdist.cluster.repairs import models_to_repair
from nbdist.protocol.reports import ModelUse


def use(state="whole", trail=1, key="model"):
    return ModelUse(key, 2, trail, state)


@pytest.mark.parametrize(
    ("uses", "if_failed", "if_finished"),
    [
        ([[], []], {}, {}),
        ([[use()], [use()]], {}, {}),
        ([[use()], []], {"model": False}, {}),
        ([[use()], [use(trail=2)]], {"model": False}, {}),
        ([[use(), use()], [use()]], {"model": False}, {}),
        ([[use("fragile")], [use("fragile")]], {"model": False}, {}),
        ([[use("cut forward")], [use()]], {"model": False}, {"model": False}),
        ([[use()], [use("cut backward")]], {"model": True}, {"model": True}),
        ([[use(), use(key="other")], [use()]], {"other": False}, {}),
    ],
)
def test_only_models_that_are_cut_short_or_out_of_step_are_repaired(uses, if_failed, if_finished):
    assert models_to_repair(dict(enumerate(uses)), failed=True) == if_failed
    assert models_to_repair(dict(enumerate(uses)), failed=False) == if_finished
