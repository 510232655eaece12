"""What a cell sees of the cluster: torchrun's variables, or a world of one."""

import os
import shutil
from contextlib import contextmanager

import pytest
import torch

from nbdist.rank import torchrun
from tests.support.workers import SUM

NUMBERS = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"]
SHOW = f"import os; print(*(os.environ[name] for name in {NUMBERS}))"
TRAIN = "wrapped(torch.ones(1, 2) * (rank + 1)).sum().backward(); print(wrapped.module.weight.grad)"
WRAP = "wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))"


def test_ranks_have_torchruns_numbers_and_no_prompt(local, remote):
    assert local.on_ranks(SHOW).lines == ["[rank 0] 0 2 0 2 0 1", "[rank 1] 1 2 1 2 0 1"]
    assert remote.on_ranks(SHOW).lines == ["[rank 0] 0 2 0 1 0 2", "[rank 1] 1 2 0 1 1 2"]
    cell = local.on_ranks("import sys; dist.is_torchelastic_launched(), hasattr(sys, 'ps1')")
    assert "(True, False)" in cell.text


def test_removed_variables_come_back(local):
    before = local.on_ranks(SHOW).text
    local.on_ranks("del os.environ['WORLD_SIZE'], os.environ['GROUP_RANK']")
    assert local.on_ranks(SHOW).text == before


def test_accelerate_is_told_the_card_unless_the_user_chose(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ACCELERATE_USE_CPU": "false"})
    environment, seat = torchrun.Environment(), torchrun.solo_seat()
    environment.give(torchrun.variables_for(seat, torch.device("cpu")))
    assert os.environ["ACCELERATE_USE_CPU"] == "false"
    environment.give(torchrun.variables_for(seat, torch.device("cuda", 1)))
    assert os.environ["ACCELERATE_TORCH_DEVICE"] == "cuda:1"
    environment.give(torchrun.variables_for(seat, torch.device("cuda", 0)))
    assert "ACCELERATE_TORCH_DEVICE" not in os.environ


@pytest.mark.parametrize("cluster", ["local", "remote"])
def test_a_solo_cell_is_a_world_of_one(cluster, request):
    notebook = request.getfixturevalue(cluster)
    before = notebook.on_ranks(SHOW).text
    assert notebook.on_ranks(SHOW, "--solo").lines == ["[ranks 0-1] 0 1 0 1 0 1"]
    assert notebook.on_ranks(SUM, "--solo").lines == ["[rank 0] 1", "[rank 1] 2"]
    cell = notebook.run(
        "%distributed --solo --ranks 1 dist.barrier(); print(dist.get_rank(), rank)"
    )
    assert cell.lines == ["[rank 1] 0 1"]
    assert notebook.on_ranks(SHOW).text == before
    assert notebook.on_ranks(SUM).lines == ["[ranks 0-1] 3"]


def test_a_solo_model_lasts_and_is_never_compared(local):
    local.on_ranks(f"torch.manual_seed(rank); {WRAP}", "--solo")
    local.on_ranks(SUM)
    cell = local.on_ranks(TRAIN, "--solo")
    assert cell.lines == ["[rank 0] tensor([[1., 1.]])", "[rank 1] tensor([[2., 2.]])"]
    assert "differ" not in local.fail(f"%%distributed --solo\n{TRAIN}; 1 / 0")
    local.on_ranks("del wrapped")


def test_the_clusters_model_is_refused_and_unharmed(local):
    local.on_ranks(WRAP)
    assert "made for the whole cluster" in local.fail(f"%%distributed --solo --ranks 0\n{TRAIN}")
    cell = local.on_ranks(f"wrapped.zero_grad(); {TRAIN}; del wrapped")
    assert cell.lines == ["[ranks 0-1] tensor([[1.5000, 1.5000]])"]


def test_a_script_may_start_and_destroy_its_solo_group(local):
    by_name = "print(int(functional.all_reduce(torch.ones(1), 'sum', dist.group.WORLD)))"
    local.on_ranks("from torch.distributed import _functional_collectives as functional")
    local.on_ranks("pair = dist.new_group([0, 1])")
    script = f"dist.init_process_group('gloo'); {by_name}; dist.destroy_process_group()"
    for _ in range(2):
        assert local.on_ranks(f"{script}\n" * 2, "--solo --ranks 1").lines == ["[rank 1] 1"] * 2
    assert local.on_ranks(f"dist.barrier(pair); del pair; {by_name}").lines == ["[ranks 0-1] 2"]
    wrong = "dist.init_process_group(rank=rank, world_size=world_size)"
    assert "a solo cell is rank 0 of 1" in local.fail(f"%%distributed --solo\n{wrong}")


def test_an_earlier_thread_keeps_the_cluster(local):
    local.on_ranks(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "earlier = ThreadPoolExecutor(1); earlier.submit(int).result()"
    )
    cell = local.on_ranks(
        "with earlier, ThreadPoolExecutor(1) as new:\n"
        "    print(*(pool.submit(dist.get_world_size).result() for pool in (earlier, new)))",
        "--solo",
    )
    assert cell.lines == ["[ranks 0-1] 2 1"]


def test_the_cluster_is_back_after_stop(local):
    code = "import time; print('asleep'); time.sleep(600)"
    cell = local.begin(f"%%distributed --solo\n{code}")
    cell.wait_for_text(r"ranks 0-1\] asleep")
    cell.stop().settle()
    assert local.on_ranks(SUM).lines == ["[ranks 0-1] 3"]


PLACE = """
import os
WORLD_SIZE = int(os.getenv("WORLD_SIZE", "1"))
RANK = int(os.getenv("RANK", "-1")) if WORLD_SIZE > 1 else -1
LOCAL_RANK = int(os.getenv("LOCAL_RANK", "-1")) if WORLD_SIZE > 1 else -1
"""
TRAINER = """
import torch
from .place import LOCAL_RANK, RANK

def train(_=None):
    if RANK in (-1, 0):
        saved = RANK, LOCAL_RANK
    return saved

def step():
    torch.optim.SGD([torch.zeros(1)]).step()
"""


@contextmanager
def imported_in_an_ordinary_cell(notebook, name):
    """A package that reads its place as Ultralytics does."""
    package = notebook.folder / name
    package.mkdir()
    (package / "place.py").write_text(PLACE)
    (package / "__init__.py").write_text(TRAINER)
    notebook.on_ranks(f"import importlib, sys; importlib.invalidate_caches(); import {name}")
    try:
        yield
    finally:
        notebook.on_ranks(f"del sys.modules['{name}'], sys.modules['{name}.place'], {name}")
        shutil.rmtree(package)


def test_ultralytics_is_alone_in_a_solo_cell_wherever_it_was_imported(local):
    with imported_in_an_ordinary_cell(local, "ultralytics"):
        cell = local.on_ranks("ultralytics.step(); print(*ultralytics.train())", "--solo")
        assert cell.lines == ["[ranks 0-1] -1 -1"]
        local.run("%dist_map ultralytics.train [0] --ranks 1\nassert results == [(-1, -1)]")
        cell = local.on_ranks("print(ultralytics.LOCAL_RANK, ultralytics.place.WORLD_SIZE)")
        assert cell.lines == ["[rank 0] 0 2", "[rank 1] 1 2"]


def test_any_other_module_that_has_kept_its_rank_is_named(local):
    cause = "`detector` has kept RANK=1 since it was imported, but this cell has RANK=0"
    with imported_in_an_ordinary_cell(local, "detector"):
        assert local.on_ranks("detector.step()").text == ""
        assert cause in local.on_ranks("detector.step()", "--solo").text
        for code in (
            "%%distributed --solo\ndetector.train()",
            "%dist_map detector.train [0] --ranks 1",
        ):
            cell = local.begin(code).wait()
            assert cell.error == "RemoteError" and cause in cell.text, cell.text
        local.on_ranks("detector.RANK = detector.LOCAL_RANK = 16  # As in LoRA.")
        assert local.on_ranks("detector.step()", "--solo").text == ""
