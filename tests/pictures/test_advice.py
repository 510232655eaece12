import pytest

from nbdist.features.timeline.verdict import verdict
from tests.support.pictures import hosts, lockstep


@pytest.mark.parametrize(
    "timelines", [lockstep([[0.1, 0.1]] * 5, transfer=0.5), lockstep([[0.1, 0.4]] * 5)]
)
def test_a_slow_link_or_partner_gets_the_time_of_one_machine_and_the_remedy(timelines):
    sentence = verdict(timelines, hosts(2))

    assert "One machine alone would be faster: about 1 s" in sentence
    assert "nbdist.together" in sentence and "--compress" in sentence


@pytest.mark.parametrize(
    "timelines",
    [lockstep([[0.1, 0.1]] * 5, transfer=0.05), lockstep([[1e-4, 1e-4]] * 500, nbytes=4)],
)
def test_a_cell_that_gains_or_does_not_train_gets_no_such_advice(timelines):
    assert "alone" not in verdict(timelines, hosts(2))
