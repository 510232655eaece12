"""`init_process_group` for plain scripts."""

import os
import socket
import subprocess
import sys

import pytest

from nbdist.errors import NbdistError
from nbdist.group import standalone as script

SCRIPT = """
import torch, torch.distributed as dist
from nbdist.group.standalone import init_process_group
init_process_group()
x = torch.ones(10**5, 2)
dist.all_reduce(x[:, 1])
print("row", x[-1].tolist())
dist.destroy_process_group()
init_process_group()
dist.all_reduce(x)
if {fails} and dist.get_rank() == 1:
    raise ValueError("a typo")
dist.barrier()
"""


def variables(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


def test_a_script_is_guarded_and_its_failing_rank_releases_the_other():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT.format(fails=True)],
            env={**os.environ, **variables(rank), "MASTER_PORT": port},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()

    assert "row [1.0, 2.0]" in first and "row [1.0, 2.0]" in second
    assert "barrier at <string>, line 13 cannot complete: rank 1" in first
    assert [rank.returncode for rank in ranks] == [1, 1]


@pytest.mark.slow
def test_a_script_runs_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(fails=False))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

    done = subprocess.run(
        [*torchrun, *rendezvous, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("[1.0, 2.0]") == 2


def test_without_torchruns_variables_it_says_what_to_do(monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)

    with pytest.raises(NbdistError, match=r"MASTER_PORT not set\. Start the script with torchrun"):
        script.init_process_group()


def test_without_gloo_it_says_why_and_points_to_dist_run(monkeypatch):
    for name, value in {**variables(0), "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(script, "gloo_problem", lambda: "Gloo does not start")

    with pytest.raises(NbdistError, match=r"Gloo does not start\. .*%dist_run"):
        script.init_process_group()


def test_in_a_cell_it_adopts_the_clusters_group(two):
    two.run("""
        from nbdist.group.standalone import init_process_group
        dist.destroy_process_group()
        init_process_group()
        dist.barrier()
    """)

    assert two.sums_are_right()
