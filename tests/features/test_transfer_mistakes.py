"""Slips that could overwrite a file, halve a value or send a checkpoint astray."""

import os
import textwrap

import psutil
import pytest
import torch

from nbdist.features.checkpoints.outbox import Outbox
from tests.support.notebook import Notebook
from tests.support.workers import JOIN_LINE, Worker, init_line

FSDP = """
import nbdist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
torch.manual_seed(0)
model, mesh = torch.nn.Linear(4, 6), init_device_mesh("cpu", (2,))
nbdist.save(model.state_dict(), "before.pt") if rank == 0 else None
fully_shard(model, mesh=mesh)
parts = model.state_dict()
summand, copy = (DTensor.from_local(torch.ones(2), mesh, [it]) for it in (Partial(), Replicate()))
"""


@pytest.fixture
def other(local):
    """The notebook has moved to this folder, and its ranks have not."""
    folder = local.folder / "other"
    folder.mkdir(exist_ok=True)
    local.run("%cd -q other")
    yield folder
    local.run("%cd -q ..")


def test_an_upload_after_cd_spares_the_first_folder_s_file(local, other):
    (local.folder / "mine.py").write_text("first")
    (other / "mine.py").write_text("other")
    (other / "also.txt").write_text("other")

    error = local.fail("%dist_upload also.txt mine.py", "NbdistError")

    assert f"would overwrite {local.folder / 'mine.py'}" in error
    assert (local.folder / "mine.py").read_text() == "first"
    assert not (local.folder / "also.txt").exists()


def test_an_upload_after_cd_replaces_its_own_copy_until_that_is_edited(local, other):
    for text in ("one", "two"):
        (other / "copied.txt").write_text(text)
        local.run("%dist_upload copied.txt")
        assert (local.folder / "copied.txt").read_text() == text

    (local.folder / "copied.txt").write_text("edited")

    assert "would overwrite" in local.fail("%dist_upload copied.txt", "NbdistError")


@pytest.mark.slow
def test_sharded_state_is_refused_with_lines_that_gather_it(notebook):
    notebook.run("%dist_init -n 2 --device cpu")
    notebook.on_ranks(FSDP)
    on_zero = "%distributed --ranks 0 "

    error = notebook.fail(on_zero + "nbdist.save({'nested': [parts]}, 'after.pt')")
    pulled = notebook.fail("%dist_pull parts --ranks 0", "NbdistError")

    assert "Nothing was saved" in error and not (notebook.folder / "after.pt").exists()
    assert "Nothing was saved" in notebook.fail(on_zero + "nbdist.save(summand, 'after.pt')")
    notebook.run(on_zero + "nbdist.save(copy, 'whole.pt')")
    assert "parts['weight'] cannot be copied" in pulled
    lines = pulled.split("\n\n")[1]
    assert lines in error
    notebook.on_ranks(f"{textwrap.dedent(lines)}\nif rank == 0: nbdist.save(state, 'after.pt')")
    saved = (torch.load(notebook.folder / name) for name in ("before.pt", "after.pt"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "advice"),
    [("(4, 2)", "a slice of it is a dict"), ("{'train': (4, 2)}", "has no rows")],
)
def test_scatter_refuses_a_table_whose_slices_are_columns(local, shape, advice):
    # A stand-in that slices as datasets.Dataset does; with a dict for a shape, a DatasetDict.
    local.run(
        "class Dataset:\n"
        f"    shape, columns = {shape}, dict(x=[1, 2, 3, 4], y=[5, 6, 7, 8])\n"
        "    def __getitem__(self, rows): return {k: v[rows] for k, v in self.columns.items()}\n"
        "table = Dataset()"
    )

    assert advice in local.fail("%dist_push table --scatter", "NbdistError")
    assert local.on_ranks("'table' in globals()").text == "[ranks 0-1] False"


def test_a_script_s_arguments_arrive_as_typed(local):
    (local.folder / "echo.py").write_text("import sys; print(sys.argv[1:])")

    cell = local.run("%dist_run echo.py --gpus=0,1 --ranks 0 - 1")

    assert cell.text == "[ranks 0-1] ['--gpus=0,1', '--ranks', '0', '-', '1']"


def held(outbox):
    return [file.read_bytes() for file in outbox.waiting()]


def test_notebooks_neither_take_nor_replace_each_other_s_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebooks = (b"laptop", 12356), (b"laptop", 20000), (b"desktop", 12356)
    outboxes = [*(Outbox.of_worker(*it) for it in notebooks), Outbox.of_local_agent()]

    for number, outbox in enumerate(outboxes):
        outbox.put("ckpt.pt", lambda stream, number=number: stream.write(b"%d" % number))

    assert list(map(held, outboxes)) == [[b"0"], [b"1"], [b"2"], [b"3"]]
    assert held(Outbox.of_worker(b"laptop", 12356)) == [b"0"]
    assert len(outboxes[0].waiting_for_others()) == 3


def test_local_ranks_checkpoints_pass_to_the_next_notebook_in_their_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ended = next(pid for pid in range(10**6, 10**7) if not psutil.pid_exists(pid))
    Outbox(tmp_path, f"local {ended}").put("a.pt", lambda stream: stream.write(b"orphan"))
    Outbox(tmp_path, f"local {os.getppid()}").put("b.pt", lambda stream: stream.write(b"alive"))

    assert held(Outbox.of_local_agent()) == [b"orphan"]
    assert held(Outbox.of_worker(b"laptop", 12356)) == []


@pytest.mark.slow
def test_two_workers_in_one_folder_each_serve_their_own_notebook(notebook, tmp_path):
    def worker_for(cell):
        address, code = cell.wait_for_text(JOIN_LINE).groups()
        return Worker(tmp_path / "pc", address, "--code", code, "--procs", "1")

    save = "import nbdist; nbdist.save({!r}, 'ckpt.pt')".format
    with Notebook(tmp_path / "second") as second:
        cells = [each.begin(init_line(1, "--device cpu")) for each in (notebook, second)]
        with worker_for(cells[0]), worker_for(cells[1]):
            assert [cell.wait().error for cell in cells] == [None, None]
            (notebook.folder / "ckpt.pt").mkdir()  # So that it has to wait in the outbox.
            notebook.on_ranks(save("first"))
            second.on_ranks(save("second"))
            (notebook.folder / "ckpt.pt").rmdir()
            notebook.on_ranks("nbdist.save(0, 'next.pt')")

    assert torch.load(notebook.folder / "ckpt.pt") == "first"
    assert torch.load(second.folder / "ckpt.pt") == "second"
