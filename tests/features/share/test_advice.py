import pytest

from nbdist.cluster import diagnosis
from nbdist.cluster.execution import Execution
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import CellEnd, CellFault
from nbdist.protocol.reports import Cell


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ValueError", "Can't find a valid checkpoint at runs/checkpoint-4"),
        ("ValueError", "Tried to find runs/state but folder does not exist"),
        ("FileNotFoundError", "Checkpoint file not found: runs/last.ckpt"),
        ("RuntimeError", "Parent directory runs does not exist."),
    ],
)
@pytest.mark.parametrize("other", ["pc", "laptop"])
def test_a_librarys_missing_checkpoint_points_to_sharing_if_there_are_two_disks(
    name, message, other
):
    hosts = {rank: Host(it, "Linux", "", "work", "", "") for rank, it in enumerate(["pc", other])}
    execution = Execution(Cell(1, 7, (1,)), frozenset([1]))
    execution.on_end(1, CellEnd(1, "raised", CellFault(name, message, "")))

    error = diagnosis.failure(execution, diagnosis.ErrorContext(hosts), {})

    assert ("`%dist_share FOLDER`" in str(error)) == (other != "pc")
