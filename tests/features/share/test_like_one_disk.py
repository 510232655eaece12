"""What programs do to a folder, on real kernels."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from tests.support.shares import Shared, contents, settle
from tests.support.workers import init_line, joined

IN_TURN = "dist.all_reduce(torch.ones(1))"  # It orders the ranks, and carries no files.


@pytest.mark.parametrize("meet", ["dist.barrier()", "pass"])
def test_a_rotated_checkpoint_takes_along_the_file_that_its_remover_never_saw(shared, meet):
    cell = shared.run(
        "import time\nfor step in range(3):\n"
        "    (here / str(step)).mkdir(exist_ok=True)\n"
        "    if rank == 0: torch.save(step, here / f'{step}/model.pt')\n"
        f"    {meet}\n"
        "    torch.save(rank, here / f'{step}/rng_{rank}.pth')\n"
        "    if rank == 0 and step: shutil.rmtree(here / str(step - 1))\n"
        f"    {IN_TURN}; time.sleep(0.3)"
    )

    assert cell.text == ""
    assert shared.everywhere().keys() == {"2/model.pt", "2/rng_0.pth", "2/rng_1.pth"}
    assert os.listdir(shared.laptop) == ["2"]


def test_a_renamed_folder_loses_no_file_that_was_not_yet_in_it(shared):
    cell = shared.run(
        "(here / 'tmp').mkdir(); (here / 'tmp' / str(rank)).write_text('x')\n"
        f"{IN_TURN}\nif rank == 0: os.rename(here / 'tmp', here / 'done')\n{IN_TURN}"
    )

    assert shared.everywhere().keys() == {"done/0", "tmp/1"}
    assert len(cell.lines) == 1 and f"{shared.name}/tmp/ was renamed" in cell.text

    for pc in shared.pcs:  # What the user tidies away between cells is not brought back.
        (pc / "tmp/1").unlink()
    assert shared.run("pass").text == ""
    assert shared.everywhere().keys() == {"done/0"}


@pytest.mark.parametrize("meet", ["dist.barrier()", "pass"])
def test_a_removal_takes_no_file_that_a_rename_has_moved_away(shared, meet):
    shared.run("(here / 'd').mkdir(); (here / 'd/x').write_text('old'); None", "--ranks 0")
    cell = shared.run(
        "import time\nif rank == 1: (here / 'd/x').write_text('new'); time.sleep(0.1)\n"
        f"{IN_TURN}\n"
        "if rank == 0: os.rename(here / 'd/x', here / 'x'); shutil.rmtree(here / 'd')\n"
        f"{meet}"
    )

    assert b"new" in shared.everywhere().values()
    assert f"{shared.name}/d/x" in cell.text


def test_a_rename_elsewhere_saves_a_file_from_its_own_writer(shared):
    cell = shared.run(
        "(here / 'd').mkdir()\n"
        "if rank == 1: torch.save('first', here / 'd/x.pt'); (here / 'd/y').write_text('y')\n"
        f"{IN_TURN}\nif rank == 0: os.rename(here / 'd', here / 'moved')\n{IN_TURN}\n"
        "if rank == 1: torch.save('second', here / 'd/x.pt'); os.remove(here / 'd/y')"
    )

    files = shared.everywhere()
    first, y = sorted(it for it in files if "conflict" in it)
    assert b"first" in files[first] and files[y] == b"y" and b"second" in files["d/x.pt"]
    assert f"kept as {shared.name}/{first}" in cell.text


@pytest.mark.slow
def test_a_rename_elsewhere_saves_a_file_whose_writer_crashes(notebook, tmp_path):
    init = init_line(1, "-n 1 --device cpu")
    with joined(notebook, init, tmp_path, {"arguments": ["--procs", "1"]}) as (*workers, _):
        notebook.workers = workers
        shared = Shared(notebook)

        cell = notebook.begin(
            f"%%distributed\nimport os; d = '{shared.name}/d'; os.mkdir(d)\n"
            f"if rank == 1: torch.save('first', d + '/x.pt')\n{IN_TURN}\n"
            f"if rank == 0: os.rename(d, d + '-moved')\n{IN_TURN}\n"
            "if rank == 1: torch.save('second', d + '/x.pt'); os._exit(1)"
        ).wait()
        said = cell.text + shared.run("pass").text

        files = shared.everywhere()
        (first,) = (it for it in files if "conflict" in it)
        assert b"first" in files[first] and b"second" in files["d/x.pt"]
        assert cell.error and f"kept as {shared.name}/{first}" in said


def test_a_rename_after_a_barrier_leaves_no_copy(shared):
    cell = shared.run(
        "(here / 'tmp').mkdir(); (here / 'tmp' / str(rank)).write_text('x'); dist.barrier()\n"
        "if rank == 0: os.rename(here / 'tmp', here / 'done')"
    )

    assert cell.text == shared.run("dist.barrier()").text == ""
    assert shared.everywhere().keys() == {"done/0", "done/1"}


@pytest.mark.parametrize("ending", ["", "dist.barrier(); assert len(os.listdir(here)) == 2"])
def test_of_files_that_ranks_write_whole_in_one_cell_the_last_stays(shared, ending):
    cell = shared.run(
        "import time\nfor writer in 1, 0:\n"
        "    if rank == writer: (here / 'a.json').write_text(str(rank))\n"
        "    if rank == writer: torch.save(rank, here / 'args.bin')\n"
        f"    {IN_TURN}; time.sleep(0.5)\n{ending}"
    )

    assert cell.text == ""
    assert shared.everywhere().keys() == {"a.json", "args.bin"}
    assert shared.everywhere()["a.json"] == b"0"


def rows_in(file):
    with closing(sqlite3.connect(file)) as database:
        return [row for (row,) in database.execute("SELECT * FROM rows")]


def test_a_database_that_a_rank_has_open_can_be_read_and_loses_no_row(shared):
    add = "db.executemany('INSERT INTO rows VALUES (?)', {}); db.commit()"
    cell = shared.run(
        "import sqlite3\nif rank == 0:\n"
        "    db = sqlite3.connect(here / 'a.db'); db.execute('PRAGMA journal_mode = WAL')\n"
        f"    db.execute('CREATE TABLE rows (n)'); {add.format([[0]])}\n"
        "dist.barrier()"
    )
    assert (shared.pcs[0] / "a.db-wal").exists()
    assert rows_in(shared.laptop / "a.db") == [0]
    # A reader that closes deletes the journal, unless rank 0 still has its lock after the barrier.
    assert rows_in(shared.pcs[0] / "a.db") == [0]

    text = cell.text + shared.run(add.format([[1], [2], [3]]) + "; None", "--ranks 0").text
    assert [rows_in(it / "a.db") for it in (shared.laptop, *shared.pcs)] == [[0, 1, 2, 3]] * 3
    text += shared.run("db.close()", "--ranks 0").text

    assert text == ""
    assert shared.everywhere().keys() == {"a.db"}
    assert rows_in(shared.laptop / "a.db") == [0, 1, 2, 3]


def test_a_database_amid_a_transaction_travels_as_it_was_committed(machines):
    laptop, pc, _ = machines
    with closing(sqlite3.connect(pc.folder / "a.db", isolation_level=None)) as held:
        held.executescript("CREATE TABLE rows (n); INSERT INTO rows VALUES (0)")
        held.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE rows SET n = zeroblob(200000)")
        laptop.fetch(pc)

    assert laptop.files().keys() == {"a.db"}
    assert rows_in(laptop.folder / "a.db") == [0]


def test_a_database_that_changed_in_two_places_keeps_the_rows_of_both(machines):
    laptop, pc, _ = machines
    with closing(sqlite3.connect(pc.folder / "a.db", isolation_level=None)) as held:
        held.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (n)")
        laptop.fetch(pc)
        with closing(sqlite3.connect(laptop.folder / "a.db", isolation_level=None)) as other:
            other.execute("INSERT INTO rows VALUES ('laptop')")
        assert "A program has runs/a.db open" in pc.fetch(laptop).notes[0]
        held.execute("INSERT INTO rows VALUES ('pc')")

    assert "changed in two places" in settle(laptop, pc)[0]
    assert sorted(map(rows_in, laptop.folder.iterdir())) == [["laptop"], ["pc"]]


MAPS = {
    "numpy": "import numpy; data = numpy.memmap(here / 'a', 'uint8', 'w+', shape=4)",
    "torch": "data = torch.from_file(str(here / 'a'), True, 4, dtype=torch.uint8)",
}


@pytest.mark.parametrize("library", MAPS if sys.platform == "linux" else ["numpy"])
def test_what_is_written_through_memory_arrives(shared, library):
    shared.run(f"{MAPS[library]}; data[:2] = 1", "--ranks 0")
    shared.run("data[2] = 2", "--ranks 0")
    assert shared.everywhere() == {"a": bytes([1, 1, 2, 0])}

    cell = shared.run(
        "if rank == 0: data[3] = 3; del data\n"
        "dist.barrier(); print(list((here / 'a').read_bytes()))"
    )

    assert cell.lines == ["[ranks 0-1] [1, 1, 2, 3]"]


@pytest.mark.parametrize(
    ("change", "after"),
    [("(here / 'd/a').write_text('new')", {"d/a": b"new"}), ("shutil.rmtree(here / 'd')", {})],
)
def test_a_file_that_another_program_has_open_waits_with_one_line(shared, change, after):
    shared.run("(here / 'd').mkdir(); (here / 'd/a').write_text('old'); None", "--ranks 0")
    with open(shared.pcs[1] / "d/a", "rb") as file:
        holder = subprocess.Popen(
            [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stdout=file
        )
    with holder:
        cell = shared.run(f"if rank == 0: {change}\ndist.barrier(); dist.barrier()")
        assert len(cell.lines) == 1 and f"A program has {shared.name}/d/a open" in cell.text
        assert shared.run("pass").text == ""
        assert contents(shared.pcs[1]) == {"d/a": b"old"}
        holder.communicate(b"\n")

    assert shared.run("pass").text == ""
    assert shared.everywhere() == after
    assert (shared.laptop / "d").exists() == bool(after)


def test_ranks_take_turns_at_a_log_that_all_have_open(shared):
    cell = shared.run(
        "with open(here / 'log', 'ab', 0) as log:\n"
        "    for turn in range(4):\n"
        "        if turn % 2 == rank: log.write(b'%d' % turn)\n"
        "        dist.barrier()"
    )

    assert cell.text == ""
    assert shared.everywhere() == {"log": b"0123"}


def test_a_pc_gets_the_file_that_the_laptop_has_no_room_for(remote, shared):
    shared.run("(here / 'a').write_text('old')", "--ranks 0")
    remote.run(
        "import shutil; usage = shutil.disk_usage\n"
        "shutil.disk_usage = lambda path: usage(path)._replace(free=0)"
    )
    try:
        assert "The disk is full" in shared.run("(here / 'a').write_text('new')", "--ranks 0").text
        assert "[rank 1] new" in shared.run("print((here / 'a').read_text())", "--ranks 1").lines
    finally:
        remote.run("shutil.disk_usage = usage")

    shared.run("pass")
    assert shared.everywhere() == {"a": b"new"}


def test_a_large_file_is_on_its_way_while_the_laptop_hashes_it(remote, shared):
    remote.run(
        "from pathlib import Path; from tests.support.waiting import wait_for\n"
        "from nbdist.features.share import describing, head_start\n"
        "usual, begun = (describing.hash_stream, head_start._LARGE_BYTES), []\n"
        f"pcs = {list(map(str, shared.pcs))}\n"
        "drafts = lambda: [it for pc in pcs for it in Path(pc).glob('.*')]\n"
        "def hash_late(*arguments):\n"
        "    (draft,) = wait_for(lambda: [it for it in drafts() if it.stat().st_size], 'a draft')\n"
        "    begun.append(draft.stat().st_ino)\n"
        "    return usual[0](*arguments)\n"
        "describing.hash_stream, head_start._LARGE_BYTES = hash_late, 0"
    )
    try:
        (shared.laptop / "large").write_bytes(data := os.urandom(2**24))
        assert shared.run("pass").text == ""
    finally:
        remote.run("describing.hash_stream, head_start._LARGE_BYTES = usual")

    assert shared.everywhere() == {"large": data}
    (inode,) = remote.run("print(*begun)").lines
    assert int(inode) in [(it / "large").stat().st_ino for it in shared.pcs]


@pytest.mark.parametrize("name", [".tmpJJDkrN", "weights"])
def test_a_file_that_is_filled_in_place_is_not_taken_for_a_log(machines, name):
    laptop, pc, _ = machines
    with open(pc.folder / name, "wb", 0) as file:
        file.truncate(2**21)
        for _ in range(3):
            file.write(b"part")
            ahead = time.time() + 1  # So that it has not rested, however slow this machine is.
            os.utime(pc.folder / name, (ahead, ahead))
            trip = laptop.fetch(pc, amid_writes=True)
            assert not (trip.sent_bytes or trip.refused or trip.notes)


def test_a_temporary_file_is_never_mentioned(machines, monkeypatch):
    laptop, pc, _ = machines
    pc.write(".tmpJJDkrN", b"it has rested")
    assert not laptop.fetch(pc, amid_writes=True).refused
    note = pc.desk.copy.open_files.read

    def rename_first(file):
        if file.name == ".tmpJJDkrN":
            file.rename(pc.folder / "model.safetensors")
        return note(file)

    monkeypatch.setattr(pc.desk.copy.open_files, "read", rename_first)

    assert not settle(laptop, pc)
    assert laptop.files() == {"model.safetensors": b"it has rested"}
