"""The pure parts: dealing a step, ending a round when ranks die, and the closing line."""

import random
from collections import defaultdict, deque

import pytest
import torch

from nbdist.features.together.accumulation.batches import figures_of
from nbdist.features.together.accumulation.dealing import RoundWork, StepDealer
from nbdist.features.together.accumulation.pieces import divide
from nbdist.features.together.accumulation.rounds import Rounds
from nbdist.features.together.accumulation.summary import RankTimes, Tally, summarize

EIGHT = dict.fromkeys(range(8), 10)


def one_step(dealer, paces, transfer=0.0):
    """Returns each round's hands."""
    sizes, rounds = dict(EIGHT), []
    while sizes:
        rounds.append(hands := dealer.deal(sizes, range(len(paces)), ()))
        dealer.learn(
            {r: RoundWork(len(it), len(it) * paces[r], 1, transfer) for r, it in hands.items()}
        )
        for batch in (batch for hand in hands.values() for batch in hand):
            del sizes[batch]
    return rounds


def counts(hands):
    return [len(hand) for hand in hands.values()]


@pytest.mark.parametrize(
    ("paces", "transfer", "shares"),
    [
        ([1, 1], 0.4, [4, 4]),
        ([3, 1], 0.4, [2, 6]),
        ([1, 20], 0.4, [8, 0]),
        ([1, 1, 1], 0.4, [3, 3, 2]),
        ([1, 3], 2.5, [8, 0]),  # The partner would cost more than it adds.
    ],
)
def test_batches_are_dealt_in_order_by_speed_and_by_the_links_cost(paces, transfer, shares):
    dealer = StepDealer()
    first = one_step(dealer, paces, transfer)
    (hands,) = one_step(dealer, paces, transfer)
    assert counts(first[0]) == counts(first[1]) == [1] * len(paces)
    assert counts(hands) == shares
    assert [batch for hand in hands.values() for batch in hand] == list(range(8))


def test_noise_does_not_move_the_short_hand():
    dealer, draws = StepDealer(), random.Random(0)
    steps = [one_step(dealer, [draws.uniform(1, 1.03) for _ in range(3)], 0.4) for _ in range(30)]
    assert all(it == steps[1] for it in steps[1:])


def test_a_rank_that_was_slow_is_tried_again_and_gets_its_share_back():
    dealer = StepDealer()
    steps = [one_step(dealer, [1, 20]) for _ in range(300)]
    assert sum(counts(rounds[0])[1] for rounds in steps[1:]) == 1
    assert counts([one_step(dealer, [1, 1]) for _ in range(300)][-1][0]) == [4, 4]


def test_a_card_gets_no_batch_as_large_as_one_that_did_not_fit_unless_it_is_the_last_hope():
    dealer = StepDealer()
    one_step(dealer, [1, 1])
    dealer.did_not_fit(1, 50)
    assert dealer.deal({0: 10, 1: 10, 2: 60, 3: 50}, [0, 1], ()) == {0: [2, 3], 1: [0, 1]}
    assert dealer.deal({2: 60}, [0, 1], {(0, 2)}) == {0: [], 1: [2]}


@pytest.mark.parametrize(
    ("paces", "owners"),
    [([1, 1], [0, 1]), ([1, 1, 1], [0, 1]), ([20, 1], [1]), ([1, 1, 1, 1], [0, 1, 2, 3])],
)
def test_ranks_with_time_to_spare_own_no_slice_of_the_gradients(paces, owners):
    dealer = StepDealer()
    *_, (hands,) = (one_step(dealer, paces, 0.4) for _ in range(2))
    assert dealer.owners(hands) == owners


def test_the_owners_pieces_cover_each_value_once():
    for count, owners in ((1, [0, 1, 2]), (1_000_001, [1, 4]), (7, [3])):
        spans = [span for slice_ in divide(count, owners).values() for span in slice_]
        spans.sort(key=lambda it: it.start)
        assert [it.start for it in spans] == [0, *(it.stop for it in spans[:-1])]
        assert all(spans) and spans[-1].stop == count


def test_results_that_cost_more_to_send_than_to_compute_stay_where_they_are():
    for transfer, is_alone in ((0.1, False), (9, True)):
        one_step(dealer := StepDealer(), [1, 2], transfer)
        assert dealer.is_quicker_alone([0, 1]) == is_alone


@pytest.mark.parametrize("seed", range(5))
def test_survivors_count_the_same_contributions_whenever_ranks_die(seed):
    draws = random.Random(seed)
    for _ in range(100):
        histories = _rounds_with_deaths(draws, (0, 1, 2, 3), 4)
        assert all(it == histories[0] and len(it) == 4 for it in histories)


def _rounds_with_deaths(draws, ranks, count):
    logs, wires = {rank: Rounds(rank, ranks) for rank in ranks}, defaultdict(deque)
    living, gone, histories = set(ranks), defaultdict(frozenset), defaultdict(list)

    def send(rank, message):
        for other in set(ranks) - {rank}:
            wires[rank, other].append(message)

    def contribute(rank):
        logs[rank].add(logs[rank].number, rank, own := (logs[rank].number, rank))
        send(rank, own)

    for rank in ranks:
        contribute(rank)
    for _ in range(3000):
        rank, other = draws.choice(sorted(living)), draws.choice(ranks)
        if draws.random() < 0.01 and len(living) > 2:
            living.remove(rank)
        elif other not in living | gone[rank] and draws.random() < 0.3:
            gone[rank] |= {other}
            for message in (*logs[rank].leave_behind(gone[rank]), gone[rank]):
                send(rank, message)
        elif other not in gone[rank] and wires[other, rank]:
            if isinstance(message := wires[other, rank].popleft(), frozenset):
                logs[rank].flushed[other] = message
            elif isinstance(message, int):
                logs[rank].note_finished(other, message)
            else:
                logs[rank].add(*message, message)
        elif logs[rank].number < count and not logs[rank].awaited():
            histories[rank].append(list(logs[rank].finish()))
            send(rank, logs[rank].number - 1)
            contribute(rank)
        elif all(logs[rank].number == count for rank in living):
            break
    return [histories[rank] for rank in living]


@pytest.mark.parametrize(
    ("batches", "exchanging", "transfer", "words"),
    [
        (
            (6, 2),
            0.3,
            0.3,
            "75% of the batches, rank 1 took 25%. Exchanging: 5%. 1.27 times rank 0",
        ),
        ((4, 4), 4, 4, "1.00 times rank 0 alone. The link is slow for these gradients: start with"),
        ((8, 0), 0, 0, "raise accumulate, or train with `--ranks 0`."),
    ],
)
def test_the_closing_line_gives_the_gain_and_its_remedy(batches, exchanging, transfer, words):
    tally = Tally()
    tally.count({0: RoundWork(batches[0], batches[0], 0, 0), 1: RoundWork(batches[1], 6, 0, 0)})
    own = RankTimes(batches[0] + exchanging, exchanging, tally.saved(0), "lab-pc cuda:0")
    other = own._replace(processor="den-pc cuda:0")
    assert words in summarize(1, tally, {0: own, 1: other}, transfer, "accumulate", False)


def test_the_closing_line_doubts_the_gain_of_ranks_on_one_processor():
    tally = Tally()
    tally.count({0: RoundWork(4, 4, 0, 0), 1: RoundWork(4, 4, 0, 0)})
    own = RankTimes(4, 0, tally.saved(0), "laptop cpu")
    apart, shared = (
        summarize(1, tally, {0: own, 1: own._replace(processor=it)}, 0, "accumulate", False)
        for it in ("lab-pc cpu", "laptop cpu")
    )

    assert apart.endswith("2.00 times rank 0 alone.")
    assert shared == f"{apart} The true gain may be less: rank 0 shared its processor."


def test_batches_may_differ_by_rounding_and_by_paths_but_not_by_a_token():
    def batch(token=5, noise=0.0, path="a/1.png"):
        picture = torch.linspace(0, 1, 9000) + noise
        return figures_of({"ids": torch.tensor([[token, 70000]]), "x": picture, "path": [path]})

    assert batch().matches(batch(noise=1e-4, path="a\\1.png"))
    assert not batch().matches(batch(token=6)) and not batch().matches(batch(noise=0.1))
