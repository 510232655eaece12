import pytest

from nbdist.machine.torch_versions import PINNED
from tests.support import stopping
from tests.support.accumulation import OWN_LOOP


@pytest.mark.slow
def test_a_linux_rank_trains_with_a_windows_rank(windows_pc):
    said = windows_pc.started.lines[-1]
    assert said == "Using the zmq transport: Gloo cannot join Linux with Windows."
    assert PINNED in windows_pc.started.text

    stopping.prepare(windows_pc)
    stopping.assert_healthy(windows_pc)
    stopping.check_raising_rank(windows_pc)
    windows_pc.on_ranks("del model, optimizer")


@pytest.mark.slow
def test_dealing_a_steps_batches_with_a_windows_rank_gives_one_pcs_numbers(windows_pc):
    windows_pc.on_ranks(f"{OWN_LOOP}\nbuild(); train(); alone = state()", "--solo")
    code = "build(); train(); torch.testing.assert_close(state(), alone, rtol=1e-4, atol=1e-5)"
    assert "[ranks 0-1] 4 steps in" in windows_pc.on_ranks(code, "--together").text
    windows_pc.on_ranks("assert taken; del model, optimizer")
