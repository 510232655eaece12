import psutil
import pytest

from tests.support.notebook import Notebook
from tests.support.shares import contents
from tests.support.waiting import wait_for
from tests.support.workers import init_line, joined


def test_what_a_rank_wrote_is_everywhere_after_a_barrier_and_after_its_cell(shared):
    cell = shared.run(
        "if rank == 0: (here / 'empty').mkdir()\n"
        "dist.barrier()\n"
        "for step in range(3):\n"
        "    (here / 'empty' / str(rank)).write_text(f'{rank}{step}')\n"
        "    dist.barrier()\n"
        "    assert (here / 'empty' / str(1 - rank)).read_text() == f'{1 - rank}{step}'\n"
        "    dist.barrier()\n"
        "if rank == 1: (here / 'large').write_bytes(os.urandom(3_000_000))"
    )

    assert cell.text == ""
    assert shared.everywhere().keys() == {"empty/0", "empty/1", "large"}


def test_renaming_and_deleting_a_folder_is_carried_over(shared):
    shared.run("(here / 'tmp').mkdir(exist_ok=True); (here / 'tmp' / str(rank)).write_text('x')")

    cell = shared.run(
        "if rank == 0: os.rename(here / 'tmp', here / 'step')\n"
        "dist.barrier(); print(os.listdir(here), sorted(os.listdir(here / 'step')))"
    )
    assert cell.text.strip() == "[ranks 0-1] ['step'] ['0', '1']"
    shared.run("shutil.rmtree(here / 'step')", "--ranks 1")

    assert [list(it.iterdir()) for it in (shared.laptop, *shared.pcs)] == [[], [], []]


@pytest.mark.parametrize("ending", ["", "dist.barrier(); assert len(os.listdir(here)) == 2"])
def test_two_ranks_additions_to_one_file_are_both_kept_with_a_note(shared, ending):
    cell = shared.run(f"with open(here / 'a.txt', 'a') as log: print(rank, file=log)\n{ending}")

    assert sorted(shared.everywhere().values()) == [b"0\n", b"1\n"]
    assert f"{shared.name}/a.txt was changed in two places" in cell.text


def test_an_edited_module_reloads_and_no_rank_changes_the_laptops_code(shared):
    (shared.laptop / "tools.py").write_text("def answer(): return 1")
    shared.run(f"from {shared.name}.tools import answer")
    (shared.laptop / "tools.py").write_text("def answer(): return 2")
    assert shared.run("print(answer())").lines[-1] == "[ranks 0-1] 2"

    cell = shared.run(
        "for name in ['tools.py', 'a.ipynb', '.bashrc']: (here / name).write_text('0')", "--ranks 0"
    )

    assert contents(shared.laptop) == {"tools.py": b"def answer(): return 2"}
    assert "changes no module, notebook or hidden file on the laptop" in cell.text
    assert contents(shared.pcs[1]) == dict.fromkeys(["tools.py", "a.ipynb", ".bashrc"], b"0")


@pytest.mark.slow
def test_a_distributed_checkpoint_loads_at_once_and_reaches_the_laptop(shared):
    cell = shared.run(
        "import torch.distributed.checkpoint as dcp\n"
        "dcp.save({'a': torch.ones(2), 'b': torch.ones(3)}, checkpoint_id=here / 'step')\n"
        "state = {'a': torch.zeros(2), 'b': torch.zeros(3)}\n"
        "dcp.load(state, checkpoint_id=here / 'step'); print(sum(map(sum, state.values())))"
    )

    assert "[ranks 0-1] tensor(5.)" in cell.lines
    assert "step/.metadata" in shared.everywhere()


@pytest.mark.slow
def test_a_log_that_never_rests_reaches_the_laptop_during_its_cell(remote, shared):
    cell = remote.begin(
        f"%%distributed --ranks 1\nimport time\nwith open('{shared.name}/log', 'wb', 0) as log:\n"
        "    while True: log.write(b'step '); time.sleep(0.05)"
    )
    wait_for((shared.laptop / "log").exists, "the log")

    with open(shared.laptop / "log", "rb") as followed:
        assert followed.read().startswith(b"step ")
        wait_for(followed.read, "more of the log, in the file that is open")
    cell.stop()


def test_a_folder_from_elsewhere_is_shared_listed_and_stopped(remote, tmp_path):
    (tmp_path / "a.csv").write_text("1")
    assert "--as" in remote.fail(f"%dist_share {tmp_path}", "NbdistError")
    assert "--as takes a name" in remote.fail(f"%dist_share {tmp_path} --as ..", "NbdistError")

    remote.run(f'%dist_share "{tmp_path}" --as "far away"')
    assert f"far away ({tmp_path}): 1 file." in remote.run("%dist_share").lines
    remote.run('%dist_share "far away" --stop')
    remote.on_ranks("open(f'far away/{rank}', 'w').close(); dist.barrier()")

    assert contents(tmp_path) == {"a.csv": b"1"}
    assert contents(remote.workers[1].folder / "far away") == {"a.csv": b"1", "1": b""}


def test_a_checkpoint_that_one_rank_lacks_points_to_sharing(remote):
    cell = (
        "%%distributed\nimport os\n"
        "if rank == 0: os.mkdir('apart'); torch.save(1, 'apart/ckpt.pt')\n"
        "dist.barrier(); torch.load('apart/ckpt.pt')"
    )
    assert "`%dist_share apart`" in remote.fail(cell)

    remote.run("%dist_share apart")

    assert "[ranks 0-1] 1" in remote.on_ranks("torch.load('apart/ckpt.pt')").lines
    remote.run("%dist_share --stop")


@pytest.mark.slow
def test_barriers_share_while_the_laptop_sleeps_and_after_it_restarts(tmp_path):
    init, pc = init_line(2, "--device cpu"), {"arguments": ["--procs", "1"]}
    with Notebook(tmp_path / "laptop") as notebook, joined(notebook, init, tmp_path, pc, pc) as pcs:
        folders = [worker.folder for worker in pcs[:2]]
        notebook.run("%dist_share runs gone")
        notebook.on_ranks("open(f'runs/{rank}', 'w').write('old')")
        notebook.begin(
            "%%distributed\nimport os, time\nprint('waiting')\n"
            "while not os.path.exists('go'): time.sleep(0.05)\n"
            "with open(f'runs/{rank}', 'w') as file: file.write('new')\n"
            "dist.barrier()\nos.rename('go', 'saw-' + open(f'runs/{1 - rank}').read())"
        ).wait_for_text("ranks 0-1. waiting")
        psutil.Process(notebook.process.pid).suspend()
        for folder in folders:
            (folder / "go").touch()
        wait_for(lambda: all((it / "saw-new").exists() for it in folders), "the barrier")

        notebook.restart()
        (notebook.folder / "gone").rmdir()
        text = notebook.run(init).text

        assert "Sharing runs" in text and "gone is no longer shared" in text
        assert not (notebook.folder / "gone").exists()
        wait_for(lambda: set(contents(notebook.folder / "runs").values()) == {b"new"}, "the files")
        notebook.run("%dist_wait")
        notebook.on_ranks(
            "if rank == 1: os.rename('runs/0', 'runs/2')\n"
            "dist.barrier(); assert sorted(os.listdir('runs')) == ['1', '2']"
        )
        assert contents(notebook.folder / "runs") == {"1": b"new", "2": b"new"}

        notebook.run("%dist_shutdown")
        notebook.run(init)
        assert "Nothing is shared" in notebook.run("%dist_share").text


@pytest.mark.slow
def test_ranks_on_the_laptop_share_its_own_folder_and_guard_its_code(tmp_path):
    init = init_line(1, "-n 2 --device cpu")
    with Notebook(tmp_path / "laptop") as notebook, joined(notebook, init, tmp_path, {}) as (pc, _):
        (tmp_path / "far").mkdir()
        (tmp_path / "far/tools.py").write_text("answer = 42")
        (notebook.folder / ".gitignore").write_text("runs/\n")
        notebook.run("%dist_share . runs")
        notebook.run("%dist_share ../far --as far")

        cell = notebook.on_ranks(
            "import os; from far.tools import answer\nopen(f'runs/{rank}', 'w').close()\n"
            "if rank == 2: open('made.py', 'w').close()\n"
            "dist.barrier(); print(answer, sorted(os.listdir('runs')))"
        )

        assert "[ranks 0-2] 42 ['0', '1', '2']" in cell.lines
        assert not (notebook.folder / "made.py").exists()
        assert not contents(pc.folder / ".nbdist")  # The laptop's keys.

        notebook.run("%dist_remove 0")
        cell = notebook.on_ranks(
            "if rank == 1: os.remove('runs/0')\ndist.barrier(); print(sorted(os.listdir('runs')))"
        )
        assert "[ranks 0-1] ['1', '2']" in cell.lines
