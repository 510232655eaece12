"""`%dist_init --plain`."""

import pytest

from tests.support.notebook import Notebook
from tests.support.workers import SUM

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("plain")) as notebook:
        notebook.run("%dist_init -n 2 --device cpu --plain")
        yield notebook


def test_plain_is_torchs_own_group(plain):
    cell = plain.on_ranks(f"print(type(dist.group.WORLD) is dist.ProcessGroup); {SUM}")

    assert cell.lines == ["[ranks 0-1] True", "[ranks 0-1] 3"]


def test_solo_beside_torchs_own_group(plain):
    assert plain.on_ranks(SUM, "--solo").lines == ["[rank 0] 1", "[rank 1] 2"]
    assert plain.on_ranks(SUM).lines == ["[ranks 0-1] 3"]


def test_a_plain_group_says_that_pictures_need_the_guard(plain):
    cell = plain.begin("%%distributed --show\ndist.barrier()").wait()

    assert "--show needs nbdist's guard" in cell.text + cell.traceback
    assert "needs nbdist's guard" in plain.fail("%dist_timeline", "NbdistError")
    assert "needs nbdist's guard" in plain.fail("%dist_explore", "NbdistError")
    assert "all_reduce on 2 ranks" in plain.run("%dist_bench").text
