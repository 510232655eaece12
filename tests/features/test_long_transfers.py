"""Large values, an absent laptop, and Windows."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import nbdist
from tests.support.requirements import require
from tests.support.waiting import wait_for
from tests.support.windows import windows_python
from tests.support.workers import init_line, joined

pytestmark = pytest.mark.slow

GIB = 2**30
ONE_RANK = {"arguments": ["--procs", "1"]}
TRAINING = """
import nbdist, os, time
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)
wait_for("away")
for step in range(20): nbdist.save(torch.full([1_000_000], step), "ckpt.pt")
open("trained", "w").close()
wait_for("back")
"""


def test_two_gibibytes_go_each_way_while_status_answers(tmp_path, monkeypatch):
    require(psutil.virtual_memory().available > 6 * GIB, "6 GiB of free memory")
    monkeypatch.chdir(tmp_path)
    count, answers, peaks, moving = 2 * GIB // 8 + 1, [], [], threading.Event()

    def watch(cluster, agent, rank):
        while moving.is_set():
            answers.append(cluster.status())
            peaks.append((agent.memory_info().rss, rank.memory_info().rss))

    with nbdist.Cluster(1, device="cpu") as cluster, ThreadPoolExecutor(1) as pool:
        cluster.run("import os; pid = os.getpid()")
        rank = psutil.Process(cluster.pull("pid"))
        agent = next(it for it in rank.parents() if "local_agent_main" in " ".join(it.cmdline()))
        idle = rank.memory_info().rss
        moving.set()
        watching = pool.submit(watch, cluster, agent, rank)
        try:
            cluster.push({"large": torch.arange(count)})
            during_push = len(answers)
            back = cluster.pull("large")
        finally:
            moving.clear()
        watching.result()
        cluster.run("del large")
        wait_for(lambda: rank.memory_info().rss < idle + GIB / 4, "the rank to free the value")

    assert len(back) == count
    for start in range(0, count, 2**24):
        part = back[start : start + 2**24]
        assert torch.equal(part, torch.arange(start, start + len(part)))
    assert during_push > 3 and len(answers) > during_push + 3
    assert max(agent for agent, _ in peaks) < 80e6
    assert max(rank for _, rank in peaks) < idle + 2.5 * GIB


def test_stop_in_mid_upload_leaves_the_old_file_and_no_litter(remote):
    there = remote.workers[0].folder
    (there / "large.bin").write_bytes(b"old")
    with (remote.folder / "large.bin").open("wb") as file:
        file.truncate(GIB)

    cell = remote.begin("%dist_upload large.bin")
    remote.pump_until(lambda: list(there.glob(".*.nbdist-part")), "the upload to begin")
    cell.stop()
    (remote.folder / "large.bin").unlink()

    assert "Each file is whole" in cell.traceback
    wait_for(lambda: not list(there.glob(".*.nbdist-part")), "the half file to go")
    assert (there / "large.bin").read_bytes() == b"old"


def test_stop_does_not_wait_for_a_checkpoint_which_arrives_all_the_same(remote):
    remote.run(
        "import threading; from nbdist.disk.copying import Draft\n"
        "stopped, seal = threading.Event(), Draft.seal\n"
        "Draft.seal = lambda *it, **options: stopped.wait() and seal(*it, **options)"
    )
    try:
        cell = remote.begin(
            "%%distributed --ranks 0\nimport nbdist; nbdist.save(torch.ones(2**26), 'large.pt')"
        )
        cell.wait_for_text("Sending large.pt")
        cell.stop()
        assert "The ranks keep their variables" in cell.traceback
        assert "stopped" in cell.settle()
    finally:
        remote.run("Draft.seal = seal; stopped.set()")

    wait_for((remote.folder / "large.pt").exists, "the checkpoint")
    assert torch.load(remote.folder / "large.pt", mmap=True).sum() == 2**26


@pytest.mark.parametrize("absence", ["restart", "sleep"])
def test_training_saves_on_while_the_laptop_is_away(notebook, tmp_path, absence):
    init = init_line(1, "--device cpu")
    with joined(notebook, init, tmp_path, ONE_RANK) as (worker, _):
        notebook.on_ranks(TRAINING, "--background")
        kernel = psutil.Process(notebook.process.pid)
        (notebook.kill if absence == "restart" else kernel.suspend)()
        (worker.folder / "away").touch()
        wait_for((worker.folder / "trained").exists, "training to go on")
        assert len(list(worker.folder.glob(".nbdist-outbox/*.pt"))) == 1

        if absence == "restart":
            notebook.start()
            notebook.run(init)
        else:
            worker.wait_for_text("out of reach")
            kernel.resume()
        wait_for((notebook.folder / "ckpt.pt").exists, "the checkpoint to arrive in mid-cell")
        (worker.folder / "back").touch()
        notebook.run("%dist_wait")

        assert torch.load(notebook.folder / "ckpt.pt").unique().tolist() == [19]
        assert not list(worker.folder.glob(".nbdist-outbox/*.pt"))


def test_values_files_and_checkpoints_cross_to_windows_and_back(notebook, tmp_path):
    data, module = os.urandom(3_000_000), notebook.folder / "helpers.py"
    (notebook.folder / "my data").mkdir()
    (notebook.folder / "my data/é.bin").write_bytes(data)
    module.write_text("value = 1")
    windows = ONE_RANK | {"python": windows_python()}

    with joined(notebook, init_line(1, "--device cpu"), tmp_path, windows) as (worker, cell):
        assert "Windows" in cell.text, cell.traceback
        notebook.run(
            "import pathlib, torch\n"
            "sent, path = torch.rand(1_000_000).bfloat16(), pathlib.Path('my data/é.bin')\n"
            '%dist_push sent path\n%dist_upload "my data" helpers.py'
        )
        notebook.on_ranks(
            "import helpers, nbdist\n"
            "sent, size = sent * 2, path.stat().st_size\n"
            "nbdist.save(torch.arange(2**22), 'large.pt')\n"
            "for step in range(8): nbdist.save({'step': step, 'x': sent}, 'runs\\\\ckpt.pt')"
        )
        saved = torch.load(notebook.folder / "runs/ckpt.pt")
        module.write_text("value = 2")
        notebook.run('%dist_upload helpers.py\n%dist_download "my data\\é.bin" --to back')
        notebook.run("%dist_pull sent --as doubled\n%dist_pull path --as returned")

        assert notebook.on_ranks("helpers.value, size").text == "[rank 0] (2, 3000000)"
        assert notebook.run("torch.equal(doubled, sent * 2) and returned == path").text == "True"
        assert (notebook.folder / "back/my data/é.bin").read_bytes() == data
        assert torch.equal(torch.load(notebook.folder / "large.pt"), torch.arange(2**22))
        assert saved["step"] == 7 and len(saved["x"]) == 1_000_000
        assert not list(worker.folder.glob(".nbdist-outbox/*.pt"))
        notebook.run("%dist_shutdown")
