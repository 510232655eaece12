import pytest

from nbdist.machine.torch_versions import PINNED
from tests.support import stopping


@pytest.mark.slow
def test_a_linux_rank_trains_with_a_windows_rank(windows_pc):
    said = windows_pc.started.lines[-1]
    assert said == "Using the zmq transport: Gloo cannot join Linux with Windows."
    assert PINNED in windows_pc.started.text

    stopping.prepare(windows_pc)
    stopping.assert_healthy(windows_pc)
    stopping.check_raising_rank(windows_pc)
    windows_pc.on_ranks("del model, optimizer")
