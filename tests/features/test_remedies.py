import pytest

from nbdist.features.advice.remedies import for_fault
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import CellFault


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

    remedy = for_fault([1], CellFault(name, message, ""), hosts, bool, str)

    assert ("`%dist_share FOLDER`" in remedy) == (other != "pc")


@pytest.mark.parametrize("in_notebook", [True, False])
@pytest.mark.parametrize("ranks", [[1], [0, 1]])
def test_a_missing_variable_is_fetched_only_from_where_it_may_be(ranks, in_notebook):
    hosts = dict.fromkeys((0, 1), Host("pc", "Linux", "", "work", "", ""))
    fault = CellFault("NameError", "", "", missing="x")

    remedy = for_fault(ranks, fault, hosts, lambda name: in_notebook, str)

    assert ("%dist_push x" in remedy) == in_notebook
    assert ("%dist_resync x" in remedy) == (ranks == [1])


@pytest.mark.parametrize(
    ("name", "message", "missing", "told"),
    [
        ("ModuleNotFoundError", "", "peft", "`%dist_install peft`"),
        ("ModuleNotFoundError", "", "sklearn.metrics", "`%dist_install scikit-learn`"),
        ("ImportError", "Run `pip install -U 'accelerate>=1'`", "", "`%dist_install accelerate`"),
        ("ModuleNotFoundError", "", "fcntl", "not of the one on pc (Windows)"),
    ],
)
def test_a_missing_module_names_its_package(name, message, missing, told):
    hosts = {0: Host("pc", "Windows", "", "work", "", "")}

    assert told in for_fault([0], CellFault(name, message, "", missing), hosts, bool, lambda _: "")
