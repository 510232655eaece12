"""A map's queue, on made-up clocks."""

import random

import pytest

from nbdist.features.map.dealing import ItemDealer

ROUND_TRIP = 0.005


def simulate(count, paces):
    """The time that the items take, and how many hands were dealt."""
    dealer, now, hands = ItemDealer(count, paces), 0.0, 0
    ends = {}
    while not dealer.is_complete:
        for rank in paces.keys() - ends.keys():
            if hand := dealer.deal(rank, now, ()):
                ends[rank], hands = now + ROUND_TRIP + len(hand) * paces[rank], hands + 1
        rank = min(ends, key=ends.get)
        now, hand = ends.pop(rank), dealer.hand_of(rank)
        dealer.hand_in(rank, hand, len(hand) * paces[rank])
    return now, hands


@pytest.mark.parametrize(("count", "seconds"), [(12, 60), (31, 1), (500, 0.02), (50_000, 1e-4)])
def test_unequal_ranks_give_their_summed_speed(count, seconds):
    taken, _ = simulate(count, {0: seconds, 1: 3 * seconds})
    assert count * seconds * 0.75 / taken >= 0.9


def test_small_items_are_grouped():
    assert simulate(10_000, {0: 1e-4, 1: 1e-4})[1] < 50


def test_a_slow_rank_leaves_the_last_item_unless_the_other_is_overdue():
    dealer = ItemDealer(4, [0, 1])
    for rank, seconds in enumerate([1, 10]):
        dealer.hand_in(rank, dealer.deal(rank, 0, ()), seconds)
    assert dealer.deal(0, 10, ()) == [2]
    assert dealer.deal(1, 10, ()) == []
    assert dealer.deal(1, 12, ()) == [3]


@pytest.mark.parametrize("seed", range(100))
def test_every_item_is_finished_whoever_comes_and_goes(seed):
    chance = random.Random(seed)
    count, ranks = chance.randrange(1, 60), set(range(4))
    dealer, working, absent, done = ItemDealer(count, ranks), {}, set(), []
    ever_absent = set()
    for now in range(20_000):
        rank, event = chance.choice(sorted(ranks)), chance.random()
        if rank and event < 0.01:
            ranks.remove(rank)
            working.pop(rank, None)
            dealer.dismiss(rank)
        elif rank and event < 0.1 and seed % 2:
            absent ^= {rank}
            ever_absent.add(rank)
        elif rank not in working:
            if hand := dealer.deal(rank, now, absent):
                assert rank not in absent and dealer.finished.isdisjoint(hand)
                working[rank] = hand
        elif rank not in absent:
            hand = working.pop(rank)
            done += (part := hand[: chance.randint(1, len(hand))])
            dealer.hand_in(rank, part, chance.choice([1e-4, 0.01, 5]))
        if dealer.is_complete:
            break
    assert set(done) == set(range(count))
    assert ever_absent or len(done) == count
