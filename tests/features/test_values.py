"""%dist_push and %dist_pull, between a real notebook and real ranks."""

import pytest


def test_a_notebook_only_variable_points_to_push_which_then_sends_it(remote):
    remote.run("only_here = {'rate': 0.5}")
    assert "`%dist_push only_here`" in remote.fail("%distributed only_here")

    assert "to ranks 0-1" in remote.run("%dist_push only_here").text

    assert remote.on_ranks("only_here").text == "[ranks 0-1] {'rate': 0.5}"


def test_torch_used_in_the_notebook_first_goes_to_the_ranks_and_back(local):
    local.run("sent = torch.rand(600_000)\n%dist_push sent")
    local.on_ranks("sent += rank")

    local.run("%dist_pull sent --as both\n%dist_pull sent --ranks 1 --as one")

    checks = "torch.equal(both[0], sent), torch.equal(both[1], one), torch.equal(one, sent + 1)"
    assert local.run(checks).text == "(True, True, True)"


def test_scatter_gives_each_rank_its_rows(local):
    local.run("rows, tags = torch.arange(5), list('abcde')\n%dist_push rows, tags --scatter")

    assert local.on_ranks("print(rows.tolist(), *tags)").lines == [
        "[rank 0] [0, 1, 2] a b c",
        "[rank 1] [3, 4] d e",
    ]


def test_a_pushed_function_brings_its_globals_and_finds_the_rank_s(remote):
    remote.run("factor = 10\ndef scaled(): return factor * (rank + len('x'))\n%dist_push scaled")

    assert remote.on_ranks("scaled()").lines == ["[rank 0] 10", "[rank 1] 20"]


def test_an_instance_of_a_cell_defined_class_is_usable_in_the_notebook(local):
    local.on_ranks(
        "class Doubler(torch.nn.Module):\n"
        "    def forward(self, x): return gain * x\n"
        "gain, nested = 2, {'models': [Doubler()], 'ones': torch.ones(2, device=device)}"
    )

    local.run("%dist_pull nested --ranks 0")
    assert local.run("nested['models'][0](nested['ones'])").text == "tensor([2., 2.])"

    local.run("%dist_push nested --ranks 0")  # Coming home must not freeze the class's globals.
    assert local.on_ranks("gain = 3; Doubler()(1)").text == "[ranks 0-1] 3"


def test_a_lock_is_refused_by_name_and_the_old_value_stays(remote):
    remote.run("guarded = 'old'")
    remote.on_ranks("import threading; guarded = {'lock': threading.Lock()}")

    error = remote.fail("%dist_pull guarded --ranks 1", "NbdistError")

    assert "rank 1 (" in error and "guarded['lock'] cannot be copied" in error
    assert remote.run("guarded").text == "'old'"


def test_another_python_refuses_code_and_takes_data_and_no_rank_changes_alone(remote):
    remote.on_ranks("from nbdist.packing import payload; real, step = payload.PYTHON, 'old'")
    remote.on_ranks("payload.PYTHON = '3.99'", "--ranks 1")
    try:
        error = remote.fail("def step(): pass\n%dist_push step", "NbdistError")
        remote.run("numbers = [1, 2]\n%dist_push numbers")
    finally:
        remote.on_ranks("payload.PYTHON = real")

    assert "rank 1 (" in error and "code of step" in error and "Python 3.99" in error
    assert remote.on_ranks("print(step, numbers)").text == "[ranks 0-1] old [1, 2]"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("%dist_push", "`%dist_push?` shows"),
        ("%dist_push never_set", "no variable never_set"),
        ("%dist_pull never_set", "no variable never_set there"),
        ("%dist_pull a.b", "--as model"),
        ("%dist_pull f() --as x", "is not a variable's name"),
        ("%dist_pull rank --ranks 7", "no rank 7"),
        ("single = 1\n%dist_push single --scatter", "single (int) has no rows"),
    ],
)
def test_a_mistake_gets_advice(local, line, advice):
    assert advice in local.fail(line, "NbdistError")


def test_stop_cancels_a_push_and_leaves_the_old_value(local):
    local.on_ranks("slow = 'old'")
    local.run(
        "import os, time\n"
        "def unpack_when_told():\n"
        "    open('unpacking', 'w').close()\n"
        "    while not os.path.exists('told'): time.sleep(0.01)\n"
        "class Slow:\n"
        "    def __reduce__(self): return unpack_when_told, ()\n"
        "slow = Slow()"
    )

    cell = local.begin("%dist_push slow")
    local.pump_until((local.folder / "unpacking").exists, "the ranks to unpack")
    cell.stop()
    (local.folder / "told").touch()

    assert "The ranks keep what they had" in cell.traceback
    assert local.on_ranks("slow").text == "[ranks 0-1] 'old'"


def test_a_value_crosses_the_link_once_for_each_machine(local):
    sent = local.run(
        "(member,) = get_ipython().magics_manager.registry['TransferMagics']"
        ".notebook.cluster._server.links.values()\n"
        "before, chunks = member.delivery.sent, bytes(20 * 2**20)\n"
        "%dist_push chunks\n"
        "member.delivery.sent - before"
    )

    assert 20 < int(sent.lines[-1]) < 30
    assert local.on_ranks("print(len(chunks) >> 20); del chunks").text == "[ranks 0-1] 20"


def test_a_ddp_model_is_pulled_as_its_module(local):
    local.on_ranks("wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))")

    local.run("%dist_pull wrapped --ranks 0")

    assert local.run("print(type(wrapped).__name__); del wrapped").text == "Linear"
    local.on_ranks("del wrapped")
