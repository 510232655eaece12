import pytest

from nbdist.machine.gloo_rule import gloo_conflict


@pytest.mark.parametrize(
    ("systems", "versions", "conflict"),
    [
        (["Windows", "Windows"], ["2.13.0+cu126", "2.13.0+cpu"], ""),
        (["Darwin", "Windows"], ["2.13.0", "2.13.0"], "Windows with macOS"),
        (["Linux", "Linux"], ["2.7.0", "2.7.1"], "torch 2.7.0 with 2.7.1"),
    ],
)
def test_gloo_joins_one_system_and_one_release_of_torch_in_any_build(systems, versions, conflict):
    assert gloo_conflict(systems, versions) == conflict
