import pytest

from nbdist.net.delivery import MAIN_LANE
from nbdist.net.lanes import lane_of
from nbdist.protocol.encoding import pack_as


@pytest.mark.parametrize(
    ("tag", "lane"),
    [("widgets.comm", MAIN_LANE), ("metrics.logged", MAIN_LANE), ("files.write", "files")],
)
def test_a_cells_end_overtakes_bulk_data_but_nothing_that_the_cell_shows(tag, lane):
    assert lane_of(pack_as(tag, bytes(100_000), (0,), 7), ()) == lane
