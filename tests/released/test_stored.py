"""What nbdist 0.1.0 stored. Its own code wrote released-0.1.0/; the keys there guard nothing."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from nbdist import NbdistError
from nbdist.features.checkpoints.outbox import OUTBOX_FOLDER
from nbdist.net import keys
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, Worker, init_line

RELEASED = Path(__file__).with_name("released-0.1.0")


@pytest.fixture
def use_home(tmp_path, monkeypatch):
    def use(machine):
        home = shutil.copytree(RELEASED / machine, tmp_path / machine, dirs_exist_ok=True)
        monkeypatch.setenv("NBDIST_HOME", str(home))
        return home

    return use


def test_a_held_checkpoint_is_delivered_whole(remote):
    outbox = shutil.copytree(
        RELEASED / "outbox", remote.workers[0].folder / OUTBOX_FOLDER, dirs_exist_ok=True
    )
    (held,) = (RELEASED / "outbox").glob("*.pt")
    arrived = remote.folder / "runs/é 1.pt"
    arrived.unlink(missing_ok=True)

    remote.on_ranks("import nbdist; nbdist.save(1, 'visit.pt')", "--ranks 0")

    assert arrived.read_bytes() == held.read_bytes()
    assert torch.load(arrived)["weights"].tolist() == [0, 1, 2, 3, 4, 5]
    assert not (outbox / held.name).exists()


def test_the_two_sides_of_a_pairing_know_each_other(use_home):
    use_home("pc")
    pc, notebooks = keys.identity(), keys.notebook_keys("127.0.0.1")
    use_home("laptop")

    assert notebooks == [keys.identity().public]
    assert keys.knows_worker(pc.public)


@pytest.mark.slow
def test_a_paired_worker_joins_without_a_code_and_brings_what_it_held(notebook, tmp_path):
    shutil.copytree(RELEASED / "laptop", notebook.folder / ".nbdist", dirs_exist_ok=True)
    shutil.copytree(RELEASED / "pc", tmp_path / "pc-home")
    shutil.copytree(RELEASED / "outbox", tmp_path / "pc" / OUTBOX_FOLDER)
    cell = notebook.begin(init_line(1, "--device cpu"))

    with Worker(tmp_path / "pc", cell.wait_for_text(JOIN_LINE)[1], "--procs", "1"):
        assert cell.wait().error is None
        wait_for((notebook.folder / "runs/é 1.pt").exists, "the checkpoint")

    assert torch.load(notebook.folder / "runs/é 1.pt")["step"] == 7


@pytest.mark.parametrize("key", ["", "a" * 35, "a" * 39, "a" * 45, "~" * 40, "#" * 40, "é" * 20, 7])
@pytest.mark.parametrize(("files", "field"), [("identity.json", "secret"), ("notebooks/*", "key")])
def test_a_damaged_key_gets_a_sentence_that_names_its_file(use_home, files, field, key):
    (path,) = (use_home("pc") / "config").glob(files)
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: key}))

    with pytest.raises(NbdistError, match=f"{path.name} cannot be read: delete it"):
        keys.identity(), keys.notebook_keys("127.0.0.1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_file_that_notepad_saved_opens(use_home, encoding):
    path = use_home("pc") / "config/identity.json"
    before = keys.identity()

    path.write_text(path.read_text() + "\r\n", encoding=encoding)

    assert keys.identity() == before
