import textwrap

import pytest

from tests.group.harness import Ranks
from tests.group.training import TOLERANCES

IMPORT = "from tests.group.training import *\n"


@pytest.mark.parametrize("style", TOLERANCES)
def test_training_matches_one_process_on_the_combined_batch(three, style):
    differences = three.run(IMPORT + f"result = train({style!r})")

    assert max(differences) < TOLERANCES[style]


def test_ddp_trains_on_torchs_own_group(rank_pool):
    ranks = Ranks(rank_pool.take(2), "gloo", plain=True)

    assert max(ranks.run(IMPORT + "result = train()")) < TOLERANCES["plain"]


@pytest.mark.parametrize("failing_step", [0, 1, 3])  # Buckets are reordered in step 1.
@pytest.mark.parametrize("style", ["plain", "unused", "static", "views", "hook", "no_sync"])
def test_the_same_model_trains_on_after_a_rank_raised(rank_pool, style, failing_step):
    ranks = Ranks(rank_pool.take(2), "gloo")
    ranks.run(IMPORT + f"training = Training({style!r}); model = training.model")

    released, _ = ranks.attempt(f"""
        for step in range(5):
            training.step(step, lambda: 1 / ((step, rank) != ({failing_step}, 1)))
    """)
    checksums = [recovery["checksums"] for recovery in ranks.everywhere("recover")]
    differences = ranks.run(
        "for step in range(4): training.step(step)\nresult = training.difference()"
    )

    assert released.report.released_by == (1,)
    assert "cell 7" in released.message or "training.py" in released.message
    assert checksums[0] == checksums[1] and list(checksums[0]) == ["model"]
    assert max(differences) < TOLERANCES[style]


@pytest.mark.slow
def test_torch_compile_traces_collectives_but_not_the_guard(rank_pool):
    ranks = Ranks(rank_pool.take(2), "gloo")

    results = ranks.run(
        IMPORT
        + textwrap.dedent("""
        from torch._dynamo.convert_frame import input_codes
        def doubled_sum(x):
            dist.all_reduce(x)
            return x * 2
        total = torch.compile(doubled_sum, backend="aot_eager")(torch.ones(1))
        training = Training("compiled")
        model = training.model
        for step in range(3):
            training.step(step)
        traced = {code().co_filename for code in input_codes.seen if code()}
        parts = ("process_group.py", "call_queue.py", "work.py", "models/")
        ours = [name for name in traced if any(f"nbdist/group/{at}" in name for at in parts)]
        cell_was_traced = "<ipython-input-7-test>" in traced
        result = [total.item(), training.difference() < 1e-4, cell_was_traced, ours]
    """)
    )

    assert results == [[4, True, True, []]] * 2
    assert list(ranks[0].call("recover")["checksums"]) == ["model"]


def test_recovery_keeps_the_communication_hook(two):
    two.run(IMPORT + "training = Training('hook')")

    two.everywhere("recover")
    two.run("training.step(0)", capture=True)

    sums = [at for at in two.timeline(0).operations if at.kind == "all_reduce"]
    assert {operation.before[0].dtype for operation in sums} == {"float16"}


def test_stop_frees_a_backward_pass(two):
    two.run(IMPORT + "training = Training()")
    from_rank_1 = "lambda: rank == 1 and [time.sleep(0.01) for _ in range(10**5)]"
    running = two.start(f"training.step(0, {from_rank_1})")
    while two.wait_until_blocked(0)["operation"] != "all_reduce":
        pass

    two.everywhere("stop")

    assert all(future.result(60)["error"] for future in running)
    two.everywhere("recover")
    assert max(two.run("training.step(0); result = training.difference()")) < 1e-4


def test_a_backward_pass_that_waits_for_a_recv_is_a_deadlock(two):
    two.run(IMPORT + "training = Training()")

    endings = two.attempt("training.step(0, lambda: rank == 1 and dist.recv(torch.ones(1), 0))")

    assert [end.error for end in endings] == ["Deadlock"] * 2


def test_a_backward_pass_from_before_the_reset_is_not_silently_unaveraged(two):
    two.run(IMPORT + "training = Training(); pending = loss(training.model, batch(0, rank))")
    two.everywhere("recover")

    endings = two.attempt("pending.backward()")

    assert all("would not be averaged" in end.message for end in endings)


def test_resync_mends_a_model_and_an_optimizer_that_has_no_state(two):
    two.run(
        IMPORT + "model = DistributedDataParallel(Net())\n"
        "optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + rank)\n"
        "loss(model, batch(0, rank)).backward()\n"
        "if rank == 1: optimizer.step()"
    )
    apart = two.everywhere("recover")

    results = two.run("""
        from nbdist.group.models.training_state import broadcast_state
        counter = torch.tensor(rank)
        for thing in (model, optimizer, counter):
            broadcast_state(thing, 1)
        loss(model, batch(1, rank)).backward()
        optimizer.step()
        result = counter.item(), optimizer.state[model.module.words.weight]["step"].item()
    """)

    together = two.everywhere("recover")
    assert apart[0] != apart[1] and together[0] == together[1]
    assert results == [[1, 2], [1, 2]]


def test_resync_refuses_different_models(two):
    endings = two.attempt("""
        from nbdist.group.models.training_state import broadcast_state
        broadcast_state(torch.nn.Linear(2, 2 + rank), 0)
    """)

    assert all("nothing was copied" in end.message for end in endings)


def test_functional_collectives_and_device_meshes(rank_pool, transport):
    ranks = Ranks(rank_pool.take(4), transport)

    results = ranks.run("""
        import torch.distributed._functional_collectives as functional
        from torch.distributed.device_mesh import init_device_mesh
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("column", "row"))
        row, mine = mesh["row"], torch.tensor([rank, rank + 10.0])
        result = [
            tensor.tolist()
            for tensor in (
                functional.all_reduce(mine, "sum", mesh["column"]),
                functional.all_gather_tensor(mine, 0, row),
                functional.reduce_scatter_tensor(mine, "avg", 0, row),
                functional.all_to_all_single(mine, None, None, row),
                functional.broadcast(mine, 3, dist.group.WORLD),
            )
        ]
    """)

    assert results[0] == [[2, 22], [0, 10, 1, 11], [0.5], [0, 1], [3, 13]]
    assert results[3] == [[4, 24], [2, 12, 3, 13], [12.5], [12, 13], [3, 13]]


def test_a_distributed_checkpoint_is_saved_in_the_background(two, tmp_path):
    results = two.run(f"""
        import torch.distributed.checkpoint as checkpoint
        state = {{f"weight{{rank}}": torch.full((3,), rank + 1.0)}}
        checkpoint.async_save(state, checkpoint_id={str(tmp_path)!r}).result()
        loaded = {{f"weight{{1 - rank}}": torch.zeros(3)}}
        checkpoint.load(loaded, checkpoint_id={str(tmp_path)!r})
        result = loaded.popitem()[1].tolist()
    """)

    assert results == [[2, 2, 2], [1, 1, 1]]
