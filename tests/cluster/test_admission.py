import random

import pytest

from nbdist.cluster.admission import assign, claimed, refusal, refusals
from nbdist.protocol.frames import Held, Hello
from tests.support.hosts import host


def hello(name, procs=1, first_rank=None, had=None):
    return Hello(host(name), procs, first_rank, Held(had, (), 0, {}) if had else None)


def test_ranks_follow_host_names_as_people_count():
    queued = {name: hello(name) for name in ("pc10", "PC2", "attic")}

    assert assign({1, 2, 3}, queued) == {"attic": (1,), "PC2": (2,), "pc10": (3,)}


def test_a_claim_comes_first_and_then_the_ranks_a_machine_had():
    queued = {"a": hello("a"), "b": hello("b", had=(0,)), "c": hello("c", first_rank=1)}

    assert assign({0, 1, 2}, queued) == {"c": (1,), "b": (0,), "a": (2,)}


@pytest.mark.parametrize(
    ("newcomer", "reason"),
    [
        (hello("b", procs=2), "add --procs 1"),
        (hello("b", first_rank=0), "a has already claimed rank 0"),
        (hello("b", first_rank=5), "waiting for ranks 0-1"),
    ],
)
def test_a_machine_that_does_not_fit_is_told_why(newcomer, reason):
    assert reason in refusal({0, 1}, [hello("a", first_rank=0)], newcomer)


def test_the_latest_variables_keep_their_place_in_the_queue():
    queued = {
        "empty": hello("empty"),
        "stale": Hello(host("stale"), 1, None, Held((0,), (0,), 5, {})),
        "latest": Hello(host("latest"), 1, None, Held((0,), (0,), 9, {})),
    }

    assert refusals({0}, queued).keys() == {"empty", "stale"}
    assert assign({0, 1, 2}, queued)["latest"] == (0,)


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_arrivals_and_departures_fills_each_seat_once(seed):
    dice, vacant, queued = random.Random(seed), set(range(2, 10)), {}
    while sum(each.procs for each in queued.values()) < len(vacant):
        name = f"pc{dice.randrange(12)}"
        queued.pop(name, None)
        had = tuple(dice.sample(range(12), 2))
        newcomer = hello(name, dice.randint(1, 3), dice.choice([None, dice.randrange(12)]), had)
        if dice.random() < 0.9 and not refusal(vacant, queued.values(), newcomer):
            queued[name] = newcomer

    seats = assign(vacant, queued)

    assert sorted(rank for ranks in seats.values() for rank in ranks) == sorted(vacant)
    for name, each in queued.items():
        assert len(seats[name]) == each.procs
        assert set(claimed(each)) <= set(seats[name])
