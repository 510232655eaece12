import random

import pytest

from nbdist.cluster import diagnosis
from nbdist.cluster.execution import Execution
from nbdist.features.advice import remedies
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import Activity, CellEnd, CellFault, Died
from nbdist.protocol.reports import Cell, Checksums, GroupReport, Recovery, Wait

HOSTS = {rank: Host(f"pc{rank}", "Windows", "", "work", "", "") for rank in range(6)}
BOOM = CellEnd(1, "raised", CellFault("ValueError", "boom", "line 3\nValueError: boom"))
RELEASED = CellEnd(
    1, "raised", CellFault("CollectiveAbandoned", "why", ""), GroupReport(released="was released")
)


def running(count):
    return Execution(Cell(1, 7, tuple(range(count))), frozenset(range(count)))


def explain(execution, checksums=None):
    recoveries = {rank: Recovery(sums) for rank, sums in (checksums or {}).items()}
    advice = diagnosis.Advice(for_differing_model=remedies.for_differing_model)
    return diagnosis.failure(execution, HOSTS, advice, recoveries)


@pytest.mark.parametrize("seed", range(30))
def test_the_verdict_does_not_depend_on_order_repeats_or_lost_progress_reports(seed):
    dice = random.Random(seed)
    endings = [BOOM, *dice.choices([CellEnd(1, "finished"), RELEASED, Died("died", "")], k=5)]
    waiting = Activity(1, Wait("barrier", (0,), "cell 7, line 1", 9), [])
    events = [*enumerate(endings)] * 2 + [(dice.randrange(6), waiting) for _ in range(seed)]
    dice.shuffle(events)
    orderly, shuffled = running(6), running(6)

    for execution, sequence in ((orderly, enumerate(endings)), (shuffled, events)):
        for rank, event in sequence:
            kinds = {
                CellEnd: execution.on_end,
                Died: execution.on_death,
                Activity: execution.on_activity,
            }
            kinds[type(event)](rank, event)

    assert shuffled == orderly
    assert not shuffled.running
    assert str(explain(shuffled)) == str(explain(orderly))


def test_the_cause_comes_first_and_the_released_ranks_take_one_line():
    execution = running(4)
    for rank in range(4):
        execution.on_end(rank, BOOM if rank == 2 else RELEASED)

    error = explain(execution)

    assert error.ranks == (2,)
    assert str(error).splitlines()[0] == "rank 2 (pc2) raised ValueError: boom"
    assert str(error).splitlines()[-1] == "[ranks 0-1,3] was released"


def test_a_silent_rank_is_gone_only_once_its_peers_have_lost_it_too():
    execution = running(2)
    execution.on_end(0, CellEnd(1, "finished"))
    witnessed = running(2)
    witnessed.on_end(0, CellEnd(1, "raised", lost=[1]))

    assert not execution.is_over(unreachable={1})
    assert not witnessed.is_over(unreachable=set())
    assert witnessed.is_over(unreachable={1})


def test_only_a_long_wait_is_shown():
    execution = running(3)
    execution.on_activity(0, Activity(1, Wait("barrier", (2,), "cell 7, line 1", 5), []))
    execution.on_activity(1, Activity(1, Wait("recv", (2,), "cell 7, line 2", 0.5), []))

    note = diagnosis.progress_note(execution, HOSTS, unreachable=())

    assert note == "… rank 0: waiting for rank 2 in barrier (cell 7, line 1)"


def test_weights_that_differ_are_named_with_the_remedy():
    execution = running(1)
    execution.on_end(0, BOOM)

    one, other = Checksums("1"), Checksums("2")

    text = str(explain(execution, {0: {"a": one, "b": one}, 1: {"a": one, "b": other}}))

    assert "%dist_resync b" in text
    assert "%dist_resync a" not in text
