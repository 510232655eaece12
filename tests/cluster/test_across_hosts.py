"""The notebook and each worker on a host of its own, in network namespaces."""

import re
from contextlib import contextmanager

import pytest

from tests.support.ops import check_ops
from tests.support.spread_cells import Cells
from tests.support.workers import LARGE_SUM, SUM, lan

pytestmark = pytest.mark.slow

TRAIN = """
torch.manual_seed(0)
alone, data = torch.nn.Linear(300, 300), torch.randn(2, 4, 300)
model = torch.nn.parallel.DistributedDataParallel(__import__("copy").deepcopy(alone))
for each, batch in ((alone, data), (model, data[rank])):
    optimizer = torch.optim.SGD(each.parameters(), lr=1)
    for _ in range(3):
        optimizer.zero_grad(); each(batch).square().mean().backward(); optimizer.step()
print(torch.allclose(alone.weight, model.module.weight, atol=1e-5))
"""
SUMS = """
import os, pathlib
step, x = 0, torch.zeros(10**6)
while not x[0]:
    step += 1
    x.fill_(step + rank)[0] = os.path.exists("enough")
    dist.all_reduce(x)
    assert x[1:].eq(2 * step + 1).all()
    pathlib.Path("summed").touch()
"""


@contextmanager
def summing(cluster):
    """Large sums run, and must all be right. Gives a function that waits for a few more."""
    folder = cluster.workers[1].folder

    def progress():
        for _ in range(3):
            (folder / "summed").unlink(missing_ok=True)
            cluster.pump_until(lambda: cell.done or (folder / "summed").exists(), "a sum")

    cell = cluster.begin(f"%%distributed{SUMS}")
    progress()
    try:
        yield progress
    finally:
        (folder / "enough").touch()
    assert cell.wait().error is None, cell.traceback
    (folder / "enough").unlink()


def assert_a_killed_worker_is_named(cluster, call, worker=1):
    """That worker has rank 1."""
    cell = cluster.begin(f"%%distributed\nimport time\nprint('in')\ntime.sleep(600 * rank)\n{call}")
    cell.wait_for_text(r"\[ranks 0-1\] in")

    cluster.workers[worker].kill()

    assert re.search(r"rank 1 \(\S+\): the machine is gone", cell.wait().traceback)


def awkward(laptop, first, second):
    laptop.set_name("laptop", resolves_to=None)
    first.set_name("pc-b", resolves_to=None)
    second.set_name("pc-a", resolves_to="127.0.1.1")
    second.add_dead_end()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with lan(tmp_path_factory.mktemp("lan"), awkward) as notebook:
        assert notebook.started.error is None, notebook.started.traceback
        yield notebook


def test_useless_host_names_and_a_dead_end_adapter_do_not_matter(cluster):
    cell = cluster.on_ranks(f"import socket; print(socket.gethostname()); {LARGE_SUM}")

    assert cell.lines == ["[rank 0] pc-a", "[rank 1] pc-b", "[ranks 0-1] tensor([3.])"]
    assert "zmq" not in cluster.started.text


def test_the_cells_of_ops_run(cluster):
    check_ops(cluster)


def test_a_torchrun_script_runs_unchanged(cluster, pytestconfig):
    script = pytestconfig.rootpath / "notebooks" / "scripts" / "train_torchrun.py"

    assert "gathered=[0, 1]" in cluster.run(f'%dist_run "{script}"').text


def test_training_goes_on_through_a_notebook_restart(cluster):
    cluster.on_ranks(
        "import os, time\nruns = globals().get('runs', 0) + 1\ngo = torch.zeros(100_000)\n"
        "while not go[0]:\n"
        "    go[0] = os.path.exists('go'); dist.all_reduce(go); time.sleep(0.01)\n"
        "print('done', runs)",
        "--background",
    )
    cluster.run("%dist_status")

    cluster.restart()

    assert "variables there were kept" in cluster.run(cluster.init).text
    (cluster.workers[0].folder / "go").touch()
    assert cluster.run("%dist_wait").lines[-1] == "[ranks 0-1] done 1"
    assert cluster.on_ranks(LARGE_SUM).text == "[ranks 0-1] tensor([3.])"


def test_output_too_large_to_hold_while_the_laptop_is_away_is_a_stated_gap(cluster):
    laptop, folder = cluster.hosts[0], cluster.workers[1].folder
    cell = cluster.begin(
        "%%distributed --ranks 0\nimport os, time\nprint('in')\n"
        "while not os.path.exists('flood'): time.sleep(0.01)\n"
        "for _ in range(20_000): print('x' * 1000)\nopen('flooded', 'w').close()"
    )
    cell.wait_for_text("in")

    laptop.cut()
    (folder / "flood").touch()
    cell.wait_for_text("out of reach")
    cluster.pump_until((folder / "flooded").exists, "the flood to end")
    laptop.heal()

    assert cell.wait().error is None
    assert re.search("[0-9,]+ bytes of output were lost", cell.text)


def test_a_machine_out_of_reach_is_shown_as_gone_and_comes_back_whole(cluster):
    cluster.on_ranks("kept = rank")
    cluster.hosts[1].cut()
    cluster.pump_until(lambda: "gone" in cluster.run("%dist_status").text, "rank 1 to be gone")

    assert "rank 1 (pc-b)" in cluster.fail("%distributed 1", "NbdistError")
    assert cluster.on_ranks("kept", "--ranks 0").text == "[rank 0] 0"
    cluster.hosts[1].heal()
    cluster.pump_until(lambda: "gone" not in cluster.run("%dist_status").text, "rank 1's return")
    assert cluster.on_ranks(f"print(kept); {SUM}").lines == [
        "[rank 0] 0",
        "[rank 1] 1",
        "[ranks 0-1] 3",
    ]


def test_a_spread_model_names_a_silent_pc_and_works_again_when_that_is_back(cluster):
    with Cells(cluster) as ranks:
        ranks.run("""
            from nbdist.group.rules import liveness
            usual, liveness.PATIENCE = liveness.PATIENCE, 8
            models = pair(saved("llama"))
        """)
        cell = ranks.begin("print('on')\nwhile True: same_tokens(models[1:] * 2)")
        cell.wait_for_text(r"\[ranks 0-1\] on")

        cluster.hosts[1].cut()
        try:
            cell.wait_for_text(r"rank 1 \(pc-b\): out of reach")
            error = cell.wait().traceback
        finally:
            cluster.hosts[1].heal()

        assert "The model has lost rank 1 (pc-b), which held layers 2-3." in error
        cluster.pump_until(lambda: not ranks.begin("same_tokens(models)").wait().error, "rank 1")
        ranks.run("liveness.PATIENCE = usual")


def test_a_cell_goes_on_when_a_pc_gets_a_new_address(cluster):
    with summing(cluster) as progress:
        cluster.hosts[1].change_address()
        progress()


def test_a_cell_goes_on_when_the_connections_between_pcs_are_reset(cluster):
    with summing(cluster) as progress:
        cluster.hosts[1].reset_connections(cluster.hosts[2])
        progress()


def test_a_cut_that_heals_costs_nothing_even_if_a_firewall_then_rejects(cluster):
    _, first, second = cluster.hosts
    with summing(cluster) as progress:
        first.reject_incoming(second)
        first.reset_connections(second)
        progress()
        first.heal()
        first.cut(second)
        progress()  # Through the notebook.
        first.heal()


def test_a_killed_worker_whose_firewall_sends_no_resets_is_named(cluster):
    """The last test of its cluster."""
    cluster.hosts[1].send_no_resets()

    assert_a_killed_worker_is_named(cluster, "dist.all_reduce(torch.ones(10**5))", worker=0)


def test_a_cluster_shrinks_right_after_a_pc_got_a_new_address(tmp_path):
    with lan(tmp_path) as notebook:
        notebook.on_ranks("kept = 7")
        for host in notebook.hosts[1:]:
            host.change_address()
        notebook.pump_until(lambda: not notebook.begin("%distributed 1").wait().error, "a cell")

        notebook.run("%dist_remove 0")

        assert notebook.on_ranks("kept, world_size").text == "[rank 0] (7, 1)"


@pytest.mark.timeout(300)
def test_workers_that_cannot_reach_each_other_train_through_the_notebook(tmp_path):
    def firewalls(_, *pcs):
        for pc in pcs:
            pc.block_incoming()
            pc.send_no_resets()

    with lan(tmp_path, firewalls) as notebook:
        assert notebook.started.error is None, notebook.started.traceback
        said = notebook.started.text
        assert said.count("host1 and host2 cannot reach each other") == 1
        assert "must stay awake" in said and "ufw allow" in said
        assert notebook.on_ranks(TRAIN).text == "[ranks 0-1] True"

        assert_a_killed_worker_is_named(notebook, "dist.recv(torch.ones(1), 1)")


def test_a_pc_behind_a_firewall_joins_the_laptops_own_rank_over_zmq(tmp_path):
    init = "%dist_init -n 1 --remote 1"
    with lan(tmp_path, lambda _, pc: pc.block_incoming(), init, pcs=1) as notebook:
        assert "Using the zmq transport" in notebook.started.text
        assert notebook.on_ranks(LARGE_SUM).text == "[ranks 0-1] tensor([3.])"
