"""One cluster's life, in order: it starts on this machine alone, grows, and shrinks."""

import re

import psutil
import pytest

from tests.support import resizing
from tests.support.notebook import Notebook
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, SUM, Worker, free_ports, has_ended

pytestmark = pytest.mark.slow

MADE_FOR_TWO = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
loader = DataLoader(range(12), sampler=DistributedSampler(range(12)))
batches = iter(loader)
pair, mesh = dist.new_group([0, 1]), init_device_mesh('cpu', (2,))
sharded = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
sharded(torch.ones(4)).sum().backward()
shard = sharded.weight.to_local().clone()
"""
PLACE = (
    "import os; names = 'RANK', 'WORLD_SIZE', 'LOCAL_RANK', 'LOCAL_WORLD_SIZE'\n"
    "assert (dist.get_rank(), dist.get_world_size()) == (rank, world_size)\n"
    "print(rank, world_size, local_rank, *map(os.environ.get, names))"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("resizing") / "laptop") as notebook:
        notebook.run("%dist_init -n 2 --device cpu")
        notebook.init = f"%dist_init --device cpu --address 127.0.0.1 --port {free_ports()}"
        notebook.worker = None
        notebook.on_ranks(resizing.SETUP + MADE_FOR_TWO)
        resizing.train(notebook)
        yield notebook
        if notebook.worker:
            notebook.worker.kill()


def pid_of(cluster, rank):
    return int(cluster.on_ranks("import os; os.getpid()", f"--ranks {rank}").text.split()[-1])


def test_a_wait_that_is_stopped_or_times_out_leaves_the_cluster_as_it_was(cluster):
    waiting = cluster.begin(f"{cluster.init} -n 3 --remote 1")
    waiting.wait_for_text(JOIN_LINE)
    assert waiting.stop().error == "KeyboardInterrupt"
    assert "timed out" in cluster.fail(
        f"{cluster.init} -n 2 --remote 1 --timeout 0.1", "NbdistError"
    )

    cell = cluster.on_ranks("dist.barrier(pair); print(world_size, len(list(loader)))")

    assert "has not grown" in waiting.text
    assert cell.text == "[ranks 0-1] 2 6"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("%dist_init -n 1 --device cpu", "`%dist_remove 1`"),
        ("%dist_init -n 3 --backend zmq", "Only -n and --remote can change"),
        ("%dist_remove all", "%dist_shutdown"),
        ("%dist_remove 2", "There is no rank 2"),
    ],
)
def test_a_line_that_would_cost_variables_is_refused(cluster, line, advice):
    assert advice in cluster.fail(line, "NbdistError")


def test_the_size_does_not_change_under_a_running_cell(cluster):
    cluster.on_ranks("import time; time.sleep(600)", "--ranks 0 --background")

    for line in ("%dist_remove 1", "%dist_init -n 3 --device cpu"):
        assert "still busy" in cluster.fail(line, "NbdistError")
    cluster.run("%dist_interrupt")


def test_a_pc_joins_last_and_is_filled_from_its_peers(cluster):
    waiting = cluster.begin(f"{cluster.init} -n 2 --remote 2")
    address, code = waiting.wait_for_text(JOIN_LINE).groups()
    cluster.worker = Worker(cluster.folder.parent / "pc", address, "--code", code, "--procs", "2")

    assert waiting.wait(240).error is None, waiting.traceback
    assert "ranks 2-3: `%dist_resync" in waiting.text
    assert "ranks 0-1: `batches`, `loader`, `mesh`, `pair`, `sharded`." in waiting.text
    assert cluster.on_ranks(PLACE).lines == [
        f"[rank {rank}] {rank} 4 {rank % 2} {rank} 4 {rank % 2} 2" for rank in range(4)
    ]
    cluster.run(resizing.RESYNC)
    resizing.train(cluster)


@pytest.mark.parametrize(
    "use",
    [
        "list(loader)",
        "next(batches)",
        "dist.barrier(pair)",
        "mesh.get_group()",
        "sharded(torch.ones(4))",
        "sharded.weight.full_tensor()",
    ],
)
def test_what_was_made_for_the_old_size_refuses(cluster, use):
    assert "before the cluster" in cluster.fail(f"%distributed --ranks 0,1 {use}")


def test_one_of_a_machines_ranks_leaves_in_mid_cell(cluster):
    pid = pid_of(cluster, 2)
    cluster.on_ranks("was = rank")
    cluster.on_ranks("import time; time.sleep(600)", "--ranks 2 --background")

    shown = cluster.run("%dist_remove 2").text

    assert "What was rank 3 is rank 2" in shown
    assert has_ended(pid)
    assert cluster.on_ranks(f"print(was); {PLACE}", "--ranks 2").lines == [
        "[rank 2] 3",
        "[rank 2] 2 3 0 2 3 0 1",
    ]
    assert len(re.findall("idle", cluster.run("%dist_status").text)) == 3
    resizing.train(cluster)


def test_a_mesh_of_the_old_shape_works_and_the_old_shards_are_kept(cluster):
    cluster.run("%dist_remove 2")
    cluster.worker.wait_for_text("removed this machine's ranks")

    cluster.on_ranks("assert sharded.weight.to_local().equal(shard)\n" + MADE_FOR_TWO)

    cell = cluster.on_ranks("sharded.weight.grad.mul(2).full_tensor().sum().item()")
    assert cell.text == "[ranks 0-1] 32.0"


def test_three_then_two_ranks_match_one_process_though_rank_0s_machine_leaves(cluster):
    cluster.run(f"{cluster.init} -n 2 --remote 2", 240)  # The worker is still waiting.
    cluster.run(resizing.RESYNC)
    cluster.run("%dist_remove 1")
    resizing.train(cluster)
    pid = pid_of(cluster, 0)

    cluster.run("%dist_remove 0")

    wait_for(lambda: has_ended(pid), "rank 0 to end")
    resizing.train(cluster)
    resizing.check_against_one_process(cluster, sizes=[2, 4, 3, 3, 2])


def test_a_local_rank_comes_last_and_a_restarted_notebook_finds_the_others(cluster):
    cluster.run("%dist_remove 0")
    cluster.run(f"{cluster.init} -n 1 --remote 1", 240)
    cell = cluster.on_ranks(f"print('model' in globals()); {SUM}")
    assert cell.lines == ["[rank 0] True", "[rank 1] False", "[ranks 0-1] 3"]

    cluster.restart()
    shown = cluster.run(f"{cluster.init} -n 1 --remote 1", 240).text

    assert "Re-attached to rank 1" in shown
    assert "rank 1's" in cluster.run(resizing.RESYNC).text
    resizing.train(cluster)
    resizing.check_against_one_process(cluster, sizes=[2, 4, 3, 3, 2, 2])


def test_smaller_numbers_drop_a_rank_that_is_gone(cluster):
    cluster.worker.kill()
    wait_for(lambda: "gone" in cluster.run("%dist_status").text, "the worker to be missed")

    assert "Removed rank 1" in cluster.run("%dist_init -n 1 --device cpu").text

    resizing.train(cluster)
    resizing.check_against_one_process(cluster, sizes=[2, 4, 3, 3, 2, 2, 1])


def test_a_cell_that_a_frozen_rank_holds_up_names_it_and_removal_frees_the_others(cluster):
    cluster.run("%dist_init -n 3 --device cpu", 240)
    frozen, dying = (psutil.Process(pid_of(cluster, rank)) for rank in (1, 2))
    frozen.suspend()
    dying.kill()
    wait_for(lambda: "starting" in cluster.run("%dist_status").text, "the death to be noticed")

    cell = cluster.begin("%distributed --ranks 0,2 1")
    cell.wait_for_text(r"waiting for rank 1 .*`%dist_remove 1`")
    cell.stop()
    cluster.run("%dist_remove 1")

    assert cluster.on_ranks(SUM).text == "[ranks 0-1] 3"
