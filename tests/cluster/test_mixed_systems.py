import pytest

from tests.support import stopping
from tests.support.windows import windows_python
from tests.support.workers import init_line, joined


@pytest.mark.slow
def test_a_linux_rank_trains_with_a_windows_rank_whose_gloo_is_broken(notebook, tmp_path):
    pc = {"python": windows_python("2.8.0")}
    with joined(notebook, init_line(1, "-n 1"), tmp_path, pc) as (_, started):
        assert started.lines[-1] == "Using the zmq transport: Gloo cannot join Linux with Windows."
        assert "2.8.0" in started.text

        stopping.prepare(notebook)
        stopping.assert_healthy(notebook)
        stopping.check_raising_rank(notebook)
