import pytest

from tests.support.soak import WEIGHTS, soaking


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_training_survives_every_kind_of_fault_without_leaking(tmp_path):
    with soaking(tmp_path, "gloo", seed=1) as soak:
        quick = [kind for kind, weight in WEIGHTS.items() if weight >= 5]
        for kind in soak.dice.sample(list(WEIGHTS), len(WEIGHTS)) + soak.dice.choices(quick, k=30):
            soak.inject(kind)

    early, late = soak.findings.footprints[-30:-20], soak.findings.footprints[-10:]
    for process in early[0]:
        for measure, slack in enumerate((30, 4, 8)):
            before, after = (min(at[process][measure] for at in part) for part in (early, late))
            assert after <= before + slack, (process, measure)
