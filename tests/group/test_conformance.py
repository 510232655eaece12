import inspect

import pytest
import torch.distributed as dist

from nbdist.group.process_group import GuardedGroup
from tests.group import conformance
from tests.group.harness import Ranks

IMPORT = "from tests.group import conformance\n"


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_operation_matches_a_single_process(rank_pool, transport, size):
    ranks = Ranks(rank_pool.take(size), transport)

    passed = ranks.run(IMPORT + f"result = conformance.run(range({size * 10}, {size * 10 + 2}))")

    assert passed == [2 * len(conformance.CHECKS)] * size


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seeds"), [(2, 20), (3, 16), (5, 6)])
def test_many_more_shapes_strides_and_dtypes(rank_pool, transport, size, seeds):
    ranks = Ranks(rank_pool.take(size), transport)

    passed = ranks.run(IMPORT + f"result = conformance.run(range({size}00, {size}00 + {seeds}))")

    assert passed == [seeds * len(conformance.CHECKS)] * size


def test_every_reduction_in_many_dtypes(three):
    code = "result = conformance.run(range(60), checks=[conformance.all_reduce])"

    assert three.run(IMPORT + code) == [60] * 3


def test_every_operation_in_a_subgroup(three):
    passed = three.run(
        IMPORT + "group = dist.new_group([0, 2])\n"
        "result = conformance.run(range(2), group=group) if rank != 1 else 0"
    )

    assert passed == [2 * len(conformance.CHECKS), 0, 2 * len(conformance.CHECKS)]


def test_a_single_rank_needs_no_peer(rank_pool, transport):
    ranks = Ranks(rank_pool.take(1), transport)

    passed = ranks.run(
        IMPORT + "result = conformance.run(range(4), checks=conformance.CHECKS[:14])"
    )

    assert passed == [4 * 14]


def test_the_guard_overrides_every_method_that_communicates():
    takes_tensors_or_waits = {
        name
        for name, method in inspect.getmembers(dist.ProcessGroup, callable)
        if "Work" in (method.__doc__ or "").partition("->")[2] or "barrier" in name
    } - {"_end_coalescing", "_register_on_completion_hook", "register_post_hook", "reconfigure"}

    assert {"allreduce", "send", "monitored_barrier"} <= takes_tensors_or_waits
    assert takes_tensors_or_waits - set(vars(GuardedGroup)) == set()


def test_no_public_collective_bypasses_the_guard(two):
    """With rank 1 outside the cell, only the guard can say so."""
    (refusals,) = two.run(
        """
        one, both = torch.ones(2), torch.ones(4)
        pair, world = [one, one.clone()], dist.group.WORLD
        calls = {
            "barrier": (), "monitored_barrier": (), "broadcast": (one, 0), "all_reduce": (one,),
            "all_reduce_coalesced": (pair,), "reduce": (one, 0), "all_gather": (pair, one),
            "all_gather_into_tensor": (both, one), "all_gather_single": (both, one),
            "all_gather_coalesced": ([[one], [one]], [one]), "gather": (one, pair),
            "gather_single": (one, both), "gather_into_tensor": (one, both),
            "scatter": (one, pair), "reduce_scatter": (one, pair),
            "reduce_scatter_tensor": (one, both), "reduce_scatter_single": (one, both),
            "all_to_all": (pair, pair), "all_to_all_single": (both, both), "send": (one, 1),
            "recv": (one,), "isend": (one, 1), "irecv": (one, 1),
            "batch_isend_irecv": ([dist.P2POp(dist.isend, one, 1)],),
            "all_gather_object": ([0, 0], 0), "gather_object": (0, [0, 0]),
            "broadcast_object_list": ([0], 0), "scatter_object_list": ([0], [0, 0], 0),
            "send_object_list": ([0], 1), "recv_object_list": ([0], 1),
        }
        verbs = "barrier broadcast reduce gather scatter all_to_all send recv".split()
        result = {}
        for name, function in vars(dist).items():
            if name[0].islower() and any(verb in name for verb in verbs) and name != "reduce_op":
                try:
                    started = function(*calls[name])
                    (started[0] if isinstance(started, list) else started).wait()
                except RuntimeError as error:
                    result[name] = str(error)
        """,
        ranks=[0],
    )

    assert len(refusals) >= 26
    assert [name for name, text in refusals.items() if "rank 1 is not running" not in text] == []


def test_a_call_that_goes_round_the_group_finds_no_native_backend(two):
    endings = two.attempt("dist.ProcessGroup._get_backend(dist.group.WORLD, torch.device('cpu'))")

    assert all("No backend" in end.message for end in endings)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND)", "non-integral"),
        ("dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.AVG)", "integral"),
        ("dist.all_reduce(torch.ones(2).to(torch.float8_e5m2))", "Invalid scalar type"),
        ("dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX)", "only ReduceOp.SUM"),
        ("dist.broadcast(torch.ones(2).to_sparse(), 0)", "dense"),
        ("dist.broadcast(torch.ones(2), 5)", "invalid root rank"),
        ("dist.all_gather([torch.ones(2)], torch.ones(2))", "expected length 2"),
        ("dist.all_to_all_single(torch.ones(3), torch.ones(3))", "does not divide equally"),
        ("dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1], [1, 2])", "add up"),
        ("dist.isend(torch.ones(2), 7)", "invalid rank 7"),
        ("dist.irecv(torch.ones(2), 1 - rank, tag=-1)", "nonnegative"),
        ("x = torch.ones(9); x.untyped_storage().resize_(0); dist.all_reduce(x)", "freed"),
    ],
)
def test_bad_arguments_raise_runtime_errors_as_with_gloo(rank_pool, call, words):
    ranks = Ranks(rank_pool.take(2), "zmq")

    endings = ranks.attempt(call)

    assert any(end.error == "RuntimeError" and words in end.message for end in endings)
    assert all(end.error for end in endings)
    assert ranks.sums_are_right()


def test_a_work_handle_can_time_out_and_be_waited_for_again(two):
    results = two.run("""
        from datetime import timedelta
        x = torch.ones(2)
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        work = dist.all_reduce(x, async_op=True)
        result = []
        if rank == 0:
            try:
                work.wait(timedelta(milliseconds=20))
            except RuntimeError as error:
                result += ["timed out" in str(error), work.is_completed()]
            dist.send(torch.ones(1), 1)
        result += [work.wait(), work.is_completed(), work.get_future().value()[0].tolist()]
    """)

    assert results == [[True, False, True, True, [2, 2]], [True, True, [2, 2]]]


def test_calls_on_one_tensor_take_effect_in_order(two):
    results = two.run("""
        small, large = torch.ones(1), torch.ones(100_000)
        for _ in range(3):
            dist.all_reduce(large, async_op=True)
            dist.all_reduce(small, async_op=True)
        dist.barrier()
        result = [small.item(), large[-1].item()]
    """)

    assert results == [[8, 8]] * 2


def test_a_callback_may_wait_for_a_collective_of_its_own(two):
    results = two.run("""
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]
        first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        result = first.then(again).wait().item()
    """)

    assert results == [4, 4]


def test_parameters_inference_tensors_and_lazy_conjugates(two):
    results = two.run("""
        weight = torch.nn.Parameter(torch.ones(2, 2))
        dist.all_reduce(weight)
        dist.all_reduce(weight.t(), async_op=True).wait()
        with torch.inference_mode():
            frozen = torch.ones(2, 2).t()
            dist.all_reduce(frozen, async_op=True).wait()
        conjugate = torch.tensor([1 + 1j]).conj()
        dist.reduce(conjugate, 0)
        result = [weight.sum().item(), frozen.sum().item(), conjugate.imag.item()]
    """)

    assert results == [[16, 8, -2], [16, 8, -1]]


def test_the_timeline_pairs_operations_across_ranks(two):
    two.run(
        """
        dist.all_reduce(torch.arange(20.0) + rank)
        dist.send(torch.tensor([5]), 1) if rank == 0 else dist.recv(torch.tensor([0]))
        """,
        capture=True,
    )

    (summed, sent), (summed_too, received) = (two.timeline(rank).operations for rank in (0, 1))
    assert (summed.key, sent.key) == (summed_too.key, received.key)
    assert (summed.kind, summed.where, summed.nbytes) == ("all_reduce", "cell 7, line 1", 80)
    assert summed.before[0].values[:2] == ("0.0", "1.0")
    assert summed.after[0].values == tuple(repr(2.0 * index + 1) for index in range(16))
    assert sent.ranks == received.ranks == (0, 1)
    assert received.after[0].values == ("5",)
    assert summed.called <= summed.matched <= summed.done


def test_the_timeline_is_bounded(rank_pool):
    ranks = Ranks(rank_pool.take(1), "zmq")

    ranks.run("for _ in range(2100): dist.all_reduce(torch.ones(1))", capture=True)

    timeline = ranks.timeline(0)
    assert (timeline.count, len(timeline.operations), len(timeline.blocked)) == (2100, 2000, 2000)
    assert sum(bool(operation.before) for operation in timeline.operations) == 50
