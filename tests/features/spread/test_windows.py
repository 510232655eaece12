import pytest

from tests.support.spread_cells import Cells


@pytest.mark.slow
def test_a_windows_rank_holds_half_a_model_and_shares_a_trainers_steps(windows_pc, tmp_path):
    with Cells(windows_pc) as ranks:
        # Windows draws other random weights, so both load the files that Linux wrote.
        ranks.run(f"folder = {str(tmp_path / 'llama')!r}; rank or saved('llama', name=folder)")
        ranks.run("""
            models = pair(folder)
            same_tokens(models)
            same_gradients(models)
            optimizers = [torch.optim.SGD(it.parameters(), 0, momentum=0.9) for it in models]
            same(optimizers, lambda it: (it.step(), it.state_dict()["state"]), **ROUNDING)
            load = lambda: AutoModelForCausalLM.from_pretrained(folder)
        """)
        ranks.run("alone = two_steps(load(), 'windows')", "--solo")
        dealt = ranks.run("same_weights(alone, two_steps(load(), 'windows'), **ROUNDING)")
        ranks.run("same_weights(alone, two_steps(nbdist.spread(folder), 'windows'), **ROUNDING)")

    assert "[ranks 0-1] 2 steps in" in dealt.text
