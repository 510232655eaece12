"""The notebook and each worker on a host of its own, in network namespaces."""

import re

import pytest

from tests.support.ops import check_ops
from tests.support.workers import LARGE_SUM, SUM, lan

pytestmark = pytest.mark.slow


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


def test_workers_that_cannot_reach_each_other_are_named_with_the_firewall_rule(tmp_path):
    with lan(tmp_path, lambda _, first, second: first.cut(second)) as notebook:
        text = notebook.started.traceback

    assert re.search(r"rank 0 \(host1, .*\) and rank 1 \(host2, .*\) cannot reach each other", text)
    assert "ufw allow" in text


def test_a_pc_behind_a_firewall_joins_the_laptops_own_rank_over_zmq(tmp_path):
    init = "%dist_init -n 1 --remote 1"
    with lan(tmp_path, lambda _, pc: pc.block_incoming(), init, pcs=1) as notebook:
        assert "Using the zmq transport" in notebook.started.text
        assert notebook.on_ranks(LARGE_SUM).text == "[ranks 0-1] tensor([3.])"
