"""%dist_upload, %dist_download and nbdist.save, with a separate folder for each machine."""

import os
import time

import pytest
import torch

from tests.support.waiting import wait_for


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_a_module_beside_the_notebook_points_to_upload_and_an_edit_runs(remote):
    write(remote.folder, {"beside.py": "def answer(): return 1"})
    assert "`%dist_upload beside.py`" in remote.fail("%distributed import beside")
    remote.run("%dist_upload beside.py")
    assert remote.on_ranks("import beside; from beside import answer; answer()").text.endswith("1")

    write(remote.folder, {"beside.py": "def answer(): return 2"})

    assert "[ranks 0-1] Reloaded beside." in remote.run("%dist_upload beside.py").lines
    assert remote.on_ranks("beside.answer(), answer()").text == "[ranks 0-1] (2, 2)"
    assert "Reloaded" not in remote.run("%dist_upload beside.py").text


def test_local_ranks_reload_an_edited_module_and_those_that_import_it(local):
    files = {"__init__": "from .train import rate", "train": "from .config import rate"}
    write(local.folder, {f"kit/{name}.py": text for name, text in files.items()})
    write(local.folder, {"kit/config.py": "rate = 1"})
    local.on_ranks("import kit")
    local.run("%dist_upload kit")

    write(local.folder, {"kit/config.py": "rate = 22"})
    local.run("%dist_upload kit/config.py")

    assert local.on_ranks("kit.rate").text == "[ranks 0-1] 22"


def test_a_broken_edit_is_reported_and_the_old_code_stays(remote):
    write(remote.folder, {"fragile.py": "value = 1"})
    remote.run("%dist_upload fragile.py\n%distributed import fragile")
    write(remote.folder, {"fragile.py": "value = 2; 1 / 0"})

    error = remote.fail("%dist_upload fragile.py", "NbdistError")

    assert "rank 0 (" in error and "ZeroDivisionError" in error
    note, value = remote.on_ranks("fragile.value").lines
    assert "fragile.py is older than the laptop's" in note and value == "[ranks 0-1] 1"
    write(remote.folder, {"fragile.py": "value = 3"})
    assert remote.run("%dist_upload fragile.py\n%distributed fragile.value").text.endswith("] 3")


def test_a_folder_is_sent_once_and_then_only_what_changed(remote):
    files = {"é 1.txt": "one", "deep/empty": "", "big": "x" * 2_500_000, ".gitignore": "*.log"}
    write(remote.folder / "my data", files | {"run.log": ""})
    os.utime(remote.folder / "my data" / "big", (0, 0))  # At rest, so it is hashed as it is sent.

    first = remote.run('%dist_upload "my data"').lines
    write(remote.workers[1].folder / "my data", {"é 1.txt": "uno"})
    second = remote.run('%dist_upload ".\\my data\\"').lines

    assert first[0] == "[ranks 0-1] Uploaded 4 files (2.4 MiB)."
    assert first[1].endswith("my data/run.log")
    assert second[:2] == [
        "[rank 0] Already up to date: 4 files.",
        "[rank 1] Uploaded my data/é 1.txt (3 bytes); 3 unchanged.",
    ]
    write(remote.workers[0].folder / "my data", {"big": "y" * 2_500_000})
    write(remote.folder / "my data", {"big": files["big"]})
    os.utime(remote.folder / "my data" / "big", (1, 1))
    assert remote.run('%dist_upload "my data"').lines[:2] == [
        "[rank 0] Uploaded my data/big (2.4 MiB); 3 unchanged.",
        "[rank 1] Already up to date: 4 files.",
    ]
    for there in (worker.folder / "my data" for worker in remote.workers):
        arrived = [it for it in there.rglob("*") if it.is_file()]
        assert {it.relative_to(there).as_posix(): it.read_text() for it in arrived} == files


def test_a_file_saved_on_one_machine_says_how_to_reach_the_other(remote):
    remote.on_ranks("torch.save(torch.ones(1), 'on_zero.pt')", "--ranks 0")

    error = remote.fail("%distributed torch.load('on_zero.pt')")
    remote.run("%dist_download on_zero.pt\n%dist_upload on_zero.pt")

    assert f"Rank 1 works in {remote.workers[1].folder} on " in error and "%dist_download" in error
    assert remote.on_ranks("torch.load('on_zero.pt')").text == "[ranks 0-1] tensor([1.])"


def test_several_machines_download_into_folders_of_their_own(remote):
    for rank, worker in enumerate(remote.workers):
        write(worker.folder, {"logs/out.txt": f"from {rank}"})

    remote.run("%dist_download logs --ranks all --to results")

    for rank in (0, 1):
        assert (remote.folder / f"results/rank{rank}/logs/out.txt").read_text() == f"from {rank}"


def test_a_download_takes_a_wildcard_or_the_worker_s_full_path(remote):
    there = remote.workers[0].folder
    write(there, {"out/a.csv": "a", "out/b.txt": "b", "out/c.txt": "c"})

    remote.run(f'%dist_download out/*.csv\n%dist_download "{there / "out" / "b.txt"}"')

    assert sorted(it.name for it in (remote.folder / "out").iterdir()) == ["a.csv", "b.txt"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("%dist_upload ../pc0", "../pc0 is outside the working folder"),
        ("%dist_upload absent.py", "There is no absent.py in"),
        ("%dist_download ../laptop", "../laptop is outside the working folder"),
        ("%dist_download absent.pt --ranks 1", "rank 1 ("),
        ("%dist_download", "`%dist_download?` shows"),
    ],
)
def test_a_mistake_gets_advice(remote, line, advice):
    assert advice in remote.fail(line, "NbdistError")


def test_files_move_while_a_cell_runs_and_modules_reload_after_it(remote):
    write(remote.folder, {"later.py": "value = 1"})
    remote.run("%dist_upload later.py\n%distributed import later, os, time")
    remote.on_ranks("while not os.path.exists('go'): time.sleep(0.01)", "--background")
    write(remote.folder, {"later.py": "import time; time.sleep(0.2); value = 2", "go": ""})

    said = remote.run("%dist_upload later.py").text
    after = remote.run("%dist_upload go\n%dist_wait\n%distributed print(later.value)")

    assert "reload when the running cell ends" in said
    assert after.lines[-1] == "[ranks 0-1] 2"
    assert "older" not in after.text


def test_the_newest_checkpoint_is_beside_the_notebook_when_the_cell_ends(remote):
    remote.on_ranks(
        "import nbdist\n"
        "for step in range(5): nbdist.save(torch.full([500_000], step), 'runs\\\\é 1.pt')",
        "--ranks 1",
    )

    assert torch.load(remote.folder / "runs/é 1.pt").unique().tolist() == [4]
    assert not list(remote.workers[1].folder.glob(".nbdist-outbox/*.pt"))


SAVE_WITH_A_PAUSE = """
import nbdist, os, time
from unittest import mock
from nbdist.features.checkpoints.on_rank import _ReportingStream as Stream
def write(self, data, write=Stream.write):
    if self.told:
        while not os.path.exists("{0}"): time.sleep(0.01)
        if "{0}" == "fail": raise OSError(28, "No space left on device")
    return write(self, data)
with mock.patch.object(Stream, "write", write):
    nbdist.save([torch.arange(2**20 + 1), torch.arange(2**21)], "{0}s/large.pt")
"""


@pytest.mark.parametrize("ending", ["finish", "stall", "fail"])
def test_a_large_checkpoint_travels_while_it_is_written_and_arrives_only_whole(remote, ending):
    there, here = remote.workers[0].folder, remote.folder / f"{ending}s"
    write(here, {"large.pt": "old"})
    os.utime(here / "large.pt", (1, 1))
    # The notebook is busy with the cell, so a thread of its own ends its patience.
    remote.run(
        "import os, threading, time\nimport nbdist.features.checkpoints.on_cluster as collecting\n"
        "collecting._STALL_SECONDS = 600\ndef tire():\n"
        f"    while not os.path.exists('{ending}s/tired'): time.sleep(0.01)\n"
        "    collecting._STALL_SECONDS = 0\n"
        "(tiring := threading.Thread(target=tire)).start()"
    )
    try:
        cell = remote.begin(f"%%distributed --ranks 0\n{SAVE_WITH_A_PAUSE.format(ending)}")
        (draft,) = remote.pump_until(lambda: list(here.glob(".*-part")), "it to be on its way")
        wait_for(lambda: draft.stat().st_size > 2**22, "its beginning to arrive")
        assert (here / "large.pt").read_text() == "old"
        os.link(draft, here / "first attempt")
        if ending != "finish":
            (here / "tired").touch()
            wait_for(lambda: not draft.exists(), "the notebook to give up")
        (there / ending).touch()
        cell.wait()
    finally:
        for signal in there / ending, here / "tired":
            signal.touch()
        remote.run("tiring.join(); collecting._STALL_SECONDS = 2")

    if ending == "fail":
        assert "No space left" in cell.traceback and (here / "large.pt").read_text() == "old"
    else:
        whole = [torch.arange(2**20 + 1), torch.arange(2**21)]
        torch.testing.assert_close(torch.load(here / "large.pt"), whole)
        assert (here / "large.pt").samefile(here / "first attempt") == (ending == "finish")
    assert not list(there.glob(".nbdist-outbox/*.pt")) and not draft.exists()


def test_the_later_of_two_machines_checkpoints_wins(remote):
    remote.on_ranks(
        "import nbdist\n"
        "if rank == 1: nbdist.save(torch.zeros(2_000_000), 'contested.pt')\n"
        "dist.barrier()\n"
        "if rank == 0: nbdist.save(torch.ones(2_000_000), 'contested.pt')"
    )

    assert torch.load(remote.folder / "contested.pt").all()


def test_a_checkpoint_never_replaces_a_newer_file_and_is_not_lost_either(remote):
    write(remote.folder, {"newer.pt": "mine"})
    os.utime(remote.folder / "newer.pt", (time.time() + 600,) * 2)

    remote.on_ranks("import nbdist; nbdist.save(7, 'newer.pt')", "--ranks 0")

    (older,) = remote.folder.glob("newer-*.pt")
    assert (remote.folder / "newer.pt").read_text() == "mine"
    assert torch.load(older) == 7
    assert f"it is here as {older.name}" in remote.on_ranks("pass").text


def test_a_checkpoint_that_cannot_be_written_is_reported_kept_and_tried_again(remote):
    (remote.folder / "blocked.pt").mkdir()

    cell = remote.on_ranks("import nbdist; nbdist.save(1, 'blocked.pt')", "--ranks 0")
    (remote.folder / "blocked.pt").rmdir()
    remote.on_ranks("nbdist.save(2, 'next.pt')", "--ranks 0")

    assert "blocked.pt did not reach the notebook" in cell.text
    assert torch.load(remote.folder / "blocked.pt") == 1


def test_a_rank_cannot_write_outside_the_notebook_s_folder(remote):
    error = remote.fail("%distributed --ranks 0 import nbdist; nbdist.save(1, '../out.pt')")
    unchecked = remote.on_ranks(
        "from nbdist.features.checkpoints.on_rank import _saver as saver\n"
        "from nbdist.features.checkpoints.outbox import Outbox\n"
        "outbox = Outbox(saver._folder)\n"
        "outbox.put('../out.pt', lambda stream: stream.write(b'x'))\n"
        "nbdist.save(1, 'fine.pt')",
        "--ranks 0",
    )
    remote.on_ranks("for file in outbox.waiting(): outbox.remove(file)", "--ranks 0")

    assert "../out.pt is outside the working folder" in error
    assert "../out.pt did not reach the notebook" in unchecked.text
    assert not (remote.folder.parent / "out.pt").exists()


@pytest.mark.parametrize("fixture", ["remote", "local"])
def test_a_cell_that_runs_with_an_older_module_says_so(request, fixture):
    notebook = request.getfixturevalue(fixture)
    write(notebook.folder, {"aging.py": "rate = 1"})
    notebook.run("%dist_upload aging.py")
    assert notebook.on_ranks("import aging").text == ""
    write(notebook.folder, {"aging.py": "rate = 22"})

    for _ in range(2):
        said = notebook.on_ranks("aging.rate").text
        assert said.count("aging.py is older than the laptop's: `%dist_upload aging.py`") == 1
    notebook.run("%dist_upload aging.py")

    assert notebook.on_ranks("aging.rate").text == "[ranks 0-1] 22"


def test_upload_as_places_a_file_or_a_folder_from_anywhere_without_finders_clutter(
    remote, tmp_path
):
    clutter = {"set/._a.csv": "", "set/Icon\r": ""} if os.name == "posix" else {}
    write(tmp_path, {"set/a.csv": "1", "notes.txt": "2"} | clutter)

    remote.run(f'%dist_upload "{tmp_path}/set" --as placed')
    remote.run(f'%dist_upload --as placed/b.csv "{tmp_path}/notes.txt"')

    for worker in remote.workers:
        placed = {it.name: it.read_text() for it in (worker.folder / "placed").iterdir()}
        assert placed == {"a.csv": "1", "b.csv": "2"}


def test_upload_as_places_what_a_pattern_matches_in_that_folder(remote, tmp_path):
    write(remote.folder, {"cfg/a.yaml": "1", "cfg/b.yaml": "2", "cfg/notes.txt": "3"})
    write(tmp_path, {"[old]/x/d.yaml": "4", "[old]/y/d.yaml": "5", "[old]/e[1].yaml": "6"})

    remote.run("%dist_upload cfg/*.yaml --as c")
    remote.run(f'%dist_upload "{tmp_path}/[old]/*/d.yaml" --as c')
    remote.run(f'%dist_upload "{tmp_path}/[old]/e[1].yaml" --as c/e.yaml')

    assert "There is no *.json in" in remote.fail("%dist_upload cfg/*.json --as c", "NbdistError")
    for folder in (worker.folder / "c" for worker in remote.workers):
        placed = {it.relative_to(folder).as_posix(): it.read_text() for it in folder.rglob("*.*")}
        assert placed == {
            "a.yaml": "1",
            "b.yaml": "2",
            "x/d.yaml": "4",
            "y/d.yaml": "5",
            "e.yaml": "6",
        }
