"""A machine that still has nbdist 0.1.0, run from that release's own source."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from msgspec import convert, to_builtins

from nbdist.errors import CollectiveError
from nbdist.features.checkpoints.outbox import OUTBOX_FOLDER
from nbdist.group.world import World
from nbdist.protocol import frames
from nbdist.protocol.reports import Peer
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, Worker, init_line

COMMIT = "2a1330c"
STORED = Path(__file__).with_name("released-0.1.0")
ON_THE_WORKER = (
    f"The notebook speaks {frames.PROTOCOL.decode()} and this machine nbdist/1: "
    "install the same nbdist release on both."
)
IN_THE_NOTEBOOK = "A machine with another nbdist release was turned away: install this one there."


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    """The options that make a `Worker` run it."""
    command = ["git", "archive", "--format=zip", COMMIT, "nbdist"]
    try:
        archive = subprocess.run(command, cwd=STORED.parents[2], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has commit {COMMIT}")
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return {"env": {"PYTHONPATH": str(folder)}}


def assert_told_to_upgrade(worker, waiting):
    assert worker.exit_status() == 1
    assert worker.output.splitlines()[-1].endswith(ON_THE_WORKER)
    assert worker.output.count("nbdist release") == 1
    assert "Traceback" not in worker.output
    waiting.wait_for_text(IN_THE_NOTEBOOK)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_paired_worker_is_told_to_upgrade_and_loses_nothing_by_it(
    notebook, tmp_path, old_release
):
    shutil.copytree(STORED / "laptop", notebook.folder / ".nbdist", dirs_exist_ok=True)
    pairing = shutil.copytree(STORED / "pc", tmp_path / "pc-home") / "config"
    outbox = shutil.copytree(STORED / "outbox", tmp_path / "pc" / OUTBOX_FOLDER)
    before = files_in(pairing) | files_in(outbox)
    waiting = notebook.begin(init_line(1, "--device cpu"))
    arguments = waiting.wait_for_text(JOIN_LINE)[1], "--procs", "1"

    with Worker(tmp_path / "pc", *arguments, **old_release) as old:
        assert_told_to_upgrade(old, waiting)
    assert before.items() <= (files_in(pairing) | files_in(outbox)).items()

    with Worker(tmp_path / "pc", *arguments):
        assert waiting.wait().error is None
        wait_for((notebook.folder / "runs/é 1.pt").exists, "the checkpoint")
    (held,) = (STORED / "outbox").glob("*.pt")
    assert (notebook.folder / "runs/é 1.pt").read_bytes() == held.read_bytes()


@pytest.mark.slow
def test_a_worker_that_comes_to_pair_is_told_to_upgrade(notebook, tmp_path, old_release):
    waiting = notebook.begin(init_line(1))
    address, code = waiting.wait_for_text(JOIN_LINE).groups()

    with Worker(tmp_path / "pc", address, "--code", code, **old_release) as old:
        assert_told_to_upgrade(old, waiting)
    assert not waiting.done


@pytest.mark.parametrize("version", [{}, {"protocol": 99}], ids=["0.1.0 names none", "newer"])
def test_a_rank_with_another_mesh_version_is_refused_in_a_sentence(version):
    world = World(0, 2, "laptop", "127.0.0.1", dist.HashStore(), torch.device("cpu"))
    try:
        said = to_builtins(world.peer) | {"rank": 1, "host": "pc"}
        del said["protocol"]

        with pytest.raises(CollectiveError) as refusal:
            world.connect([world.peer, convert(said | version, Peer)], 1)
    finally:
        world.close()

    assert str(refusal.value) == (
        "Rank 1 (pc) runs another nbdist release than rank 0 (laptop): "
        "install the same one on both."
    )
