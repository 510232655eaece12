import pytest

from nbdist.features.metrics.messages import Logged
from nbdist.features.widgets.messages import CommMessage
from nbdist.net.delivery import MAIN_LANE
from nbdist.net.lanes import lane_of
from nbdist.protocol.encoding import pack_as, tag_of
from nbdist.transfer.messages import WriteChunk


@pytest.mark.parametrize(
    ("form", "lane"),
    [(CommMessage, MAIN_LANE), (Logged, MAIN_LANE), (WriteChunk, "chunk")],
)
def test_a_cells_end_overtakes_bulk_data_but_nothing_that_the_cell_shows(form, lane):
    assert lane_of(pack_as(tag_of(form), bytes(100_000), (0,), 7), ()) == lane
