import pytest

from tests.support.spread_cells import Cells


@pytest.fixture
def ranks(local):
    """Runs cells with `--together` on two ranks, whose variables are put back afterwards."""
    with Cells(local) as cells:
        yield cells
