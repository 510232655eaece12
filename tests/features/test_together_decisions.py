"""The pure parts of `together`, under random orders of events."""

import random
from collections import Counter, defaultdict, deque

import pytest
import torch

from nbdist.features.together.agreement import Agreement
from nbdist.features.together.dealing import BatchDealer
from nbdist.features.together.merging import (
    NotFinite,
    WeightMerger,
    cut,
    momentum_for,
    outer_step,
    shares,
)
from nbdist.features.together.messages import BatchUpdate, Delta, PassStats, StateReport
from nbdist.group.four_bits import pack, unpack


class Wires:
    """Each pair's messages keep their order. A dead rank's are cut off at any point."""

    def __init__(self, ranks):
        self.alive = list(ranks)
        self.gone = {rank: set() for rank in ranks}
        self.queues = defaultdict(deque)

    def tell(self, source, messages, targets=None):
        for message in messages:
            for target in targets or self.gone:
                if target != source:
                    self.queues[source, target].append(message)

    def arrivals(self):
        return [
            (source, target)
            for (source, target), queue in self.queues.items()
            if queue and target in self.alive and source not in self.gone[target]
        ]

    def unnoticed(self):
        dead = self.gone.keys() - self.alive
        return [(it, rank) for rank in self.alive for it in sorted(dead - self.gone[rank])]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_stream", [False, True])
def test_each_batch_is_taken_once_whoever_dies(seed, is_stream):
    for chance in map(random.Random, range(seed * 60, seed * 60 + 60)):
        ranks, count = sorted(chance.sample(range(6), chance.randint(2, 4))), chance.randint(0, 40)
        known = None if is_stream else count
        wires, dealers = Wires(ranks), {rank: BatchDealer(rank, ranks, known) for rank in ranks}
        speeds = {rank: chance.choice([1, 1, 3, 10]) for rank in ranks}
        taken, busy, now = {rank: [] for rank in ranks}, set(), 0.0
        while not all(dealers[rank].is_over for rank in wires.alive):
            now += 1
            assert now < 20_000
            kind = chance.random()
            if kind < 0.01 and len(wires.alive) > 1:
                wires.alive.remove(chance.choice(wires.alive))
            elif kind < 0.1 and wires.unnoticed():
                dead, rank = chance.choice(wires.unnoticed())
                wires.gone[rank].add(dead)
                wires.tell(rank, dealers[rank].leave_behind(wires.gone[rank]))
            elif kind < 0.7 and wires.arrivals():
                source, rank = chance.choice(wires.arrivals())
                note = wires.queues[source, rank].popleft()
                wires.tell(rank, dealers[rank].receive(source, note, now))
            elif (rank := chance.choices(wires.alive, map(speeds.get, wires.alive))[0]) in busy:
                busy.remove(rank)
                wires.tell(rank, dealers[rank].finish(now, 0))
            elif (batch := dealers[rank].begin(now)) is not None:
                busy.add(rank)
                taken[rank].append(batch)
            elif is_stream:
                read = len(dealers[rank].done) + 6
                wires.tell(rank, dealers[rank].extend(min(read, count), read > count))

        assert {batch for batches in taken.values() for batch in batches} == set(range(count))
        by_survivors = Counter(batch for rank in wires.alive for batch in taken[rank])
        assert set(by_survivors.values()) <= {1}


@pytest.mark.parametrize("paces", [(1, 1), (1, 3), (10, 1), (1, 2, 5)])
def test_ranks_of_any_speeds_finish_together_though_notes_are_slow(paces):
    ranks, count, delay = list(range(len(paces))), 600, 4
    dealers, due, channels, now = (
        [BatchDealer(rank, ranks, count) for rank in ranks],
        {},
        deque(),
        0,
    )
    while sum(dealer.taken for dealer in dealers) < count:
        notes = []
        while channels and channels[0][0] <= now:
            _, source, note = channels.popleft()
            for rank in set(ranks) - {source}:
                notes += [(rank, it) for it in dealers[rank].receive(source, note, now)]
        for rank, dealer in enumerate(dealers):
            if due.get(rank, 0) <= now:
                notes += [(rank, it) for it in dealer.finish(now, 0)]
                if dealer.begin(now) is not None:
                    due[rank] = now + paces[rank]
        channels.extend((now + delay, *note) for note in notes)
        now += 1

    assert now <= 1.03 * count / sum(1 / pace for pace in paces)


def test_a_rank_that_is_stuck_gives_its_other_batches_away():
    stuck, free = BatchDealer(0, [0, 1], 20), BatchDealer(1, [0, 1], 20)
    stuck.begin(0)
    free.begin(0)
    stuck.receive(1, *free.finish(1, 0), now=1)

    free.receive(0, *stuck.tick(100), now=100)

    assert not stuck.hand and len(free.hand) == 18


def test_survivors_settle_on_one_state_whoever_dies():
    for chance in map(random.Random, range(600)):
        ranks = range(chance.randint(2, 4))
        wires, agreements, settled = Wires(ranks), {rank: Agreement(rank) for rank in ranks}, set()
        for rank, agreement in agreements.items():
            state = {part: chance.randint(0, 1) for part in "ab"}
            agreement.reports[rank] = StateReport(
                0, (chance.randint(0, 2),), PassStats(), [], state
            )
            wires.tell(rank, [agreement.reports[rank]])
        best = max(ranks, key=lambda rank: (agreements[rank].reports[rank].claim, -rank))
        best_state = agreements[best].reports[best].checksums
        for _ in range(2000):
            kind, rank = chance.random(), chance.choice(wires.alive)
            if kind < 0.04 and len(wires.alive) > 1:
                wires.alive.remove(rank)
            elif kind < 0.2 and wires.unnoticed():
                dead, rank = chance.choice(wires.unnoticed())
                wires.gone[rank].add(dead)
                if rank not in settled:
                    wires.tell(rank, [agreements[rank].announce(gone=sorted(wires.gone[rank]))])
            elif kind < 0.7 and wires.arrivals():
                source, rank = chance.choice(wires.arrivals())
                message, agreement = wires.queues[source, rank].popleft(), agreements[rank]
                if isinstance(message, StateReport):
                    agreement.reports[source] = message
                elif rank not in settled:
                    state = agreement.reports[rank].checksums | message
                    wires.tell(rank, [agreement.announce(checksums=state)])
            elif rank not in settled:
                agreement, others = agreements[rank], set(ranks) - {rank} - wires.gone[rank]
                own = agreement.reports[rank].checksums
                if not agreement.awaited(others):
                    settled.add(rank)
                    wires.tell(rank, [agreement.announce(is_settled=True)])
                for target, parts in agreement.copies_due(others).items():
                    wires.tell(rank, [{part: own[part] for part in parts}], [target])
            if settled.issuperset(wires.alive):
                break

        states = [agreements[rank].reports[rank].checksums for rank in wires.alive]
        assert settled.issuperset(wires.alive) and all(state == states[0] for state in states)
        assert best not in wires.alive or states[0] == best_state


@pytest.mark.parametrize("count", [1, 255, 256, 1000])
def test_four_bits_round_to_the_nearest_of_fifteen_levels(count):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    values[::3] = 0

    packed = pack(values)

    assert len(packed) == 132 * -(-count // 256)
    assert (unpack(packed, count) - values).abs().max() <= values.abs().max() / 14 * 1.001
    assert not unpack(packed, count)[::3].any()


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_four_bits_keep_an_overflow_in_its_block(bad):
    values = torch.ones(512)
    values[3] = bad

    finite = unpack(pack(values), 512).isfinite()

    assert not finite[:256].any() and finite[256:].all()


def test_changes_are_weighted_by_work():
    assert shares([4, 4], 1) == shares([0, 0], 1) == [0.5, 0.5]
    assert shares([9, 1], 1) == pytest.approx([27 / 28, 9 / 28])
    assert shares([9, 1], 0) == pytest.approx([3 / 4, 1 / 4])
    assert shares([4, 0, 0], 1) == shares([4, 0, 0], 0) == [1, 0, 0]


@pytest.mark.parametrize(
    ("steps", "age", "is_last"), [([2, 1], 900, False), ([30, 10], 0, False), ([30, 10], 900, True)]
)
def test_a_change_that_unequal_ranks_both_made_is_not_overshot(steps, age, is_last):
    weights = [torch.zeros(10), torch.zeros(10)]
    mergers = [WeightMerger(rank, [weights[rank]], {}) for rank in (0, 1)]
    for rank in (0, 1):
        weights[rank] += 1
        mergers[1 - rank].receive(rank, mergers[rank].next_delta(steps[rank], age, is_last))

    mergers[0].complete_round([1])

    assert weights[0].tolist() == pytest.approx([1] * 10)


@pytest.mark.parametrize(
    ("steps", "age", "expected"),
    [
        ([50, 50], 500, 0.425),
        ([50, 50, 50], 9000, 0.85 * 2 / 3),
        ([50] * 20, 500, 0.7),
        ([45, 5], 500, 0.085),
        ([50, 0], 500, 0),
        ([0, 0], 500, 0),
        ([50, 50], 100, 0.085),
        ([2, 2], 500, 0),
    ],
)
def test_momentum_grows_with_the_help_and_the_steps_so_far(steps, age, expected):
    deltas = [Delta(count, age, False, bytearray()) for count in steps]

    assert momentum_for(deltas) == pytest.approx(expected)


def test_a_newcomer_does_not_start_the_warm_up_again():
    deltas = [Delta(50, age, False, bytearray()) for age in (50, 500)]

    assert momentum_for(deltas) == pytest.approx(0.425)


def test_a_pass_ends_on_the_plain_mean():
    assert momentum_for([Delta(50, 500, True, bytearray())] * 2) == 0


@pytest.mark.parametrize(("momentum", "expected"), [(0, 2), (0.5, 2 + 0.5 * 3)])
def test_the_outer_step_is_nesterovs(momentum, expected):
    changes, velocity = [torch.tensor([3.0]), torch.tensor([1.0])], torch.tensor([2.0])

    assert outer_step(changes, [0.5, 0.5], velocity, momentum).item() == pytest.approx(expected)


@pytest.mark.parametrize(("values", "count"), [(500, 1), (40_000, 4), (1_000_000, 10)])
def test_a_small_model_has_fewer_fragments(values, count):
    assert len(cut([torch.empty(values)])) == count


def _weights():
    torch.manual_seed(0)
    strided = torch.randn(8, 5, 9, 9).to(memory_format=torch.channels_last)
    odd = [torch.randn(()), torch.empty(0, 3), torch.randn(7, dtype=torch.cfloat)]
    return [strided, *odd, torch.randn(3000)]


def test_ranks_at_any_pace_descend_together_and_end_equal():
    chance, ranks = random.Random(0), range(3)
    weights, steps = [_weights() for _ in ranks], [0, 0, 0]
    mergers = [WeightMerger(rank, weights[rank], {}) for rank in ranks]
    turn = 0
    while not all(merger.is_over for merger in mergers):
        (rank,), turn = chance.choices(ranks, [5, 2, 1]), turn + 1
        merger, others, is_last = mergers[rank], set(ranks) - {rank}, turn > 400
        if not is_last:
            steps[rank] += 1
            for weight in weights[rank]:
                weight.data = weight + 0.02 * (1 - weight)
        if not merger.missing(others):
            merger.complete_round(others)
        if merger.may_send():
            delta = merger.next_delta(steps[rank], 500, is_last)
            for other in others:
                mergers[other].receive(rank, delta)
    for merger in mergers:
        merger.return_to_base()

    for first, *rest in zip(*weights, strict=True):
        assert all(torch.equal(first, other) for other in rest)
        assert torch.allclose(first, torch.ones_like(first), atol=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_a_weight_is_merged_whenever_and_wherever_it_thaws(seed):
    chance, ranks = random.Random(seed), range(3)
    late, steps = [torch.zeros(5000) for _ in ranks], [0, 0, 0]
    mergers = [WeightMerger(rank, _weights(), {"late": late[rank]}) for rank in ranks]
    thaws_at, turn = [chance.randrange(40), chance.randrange(200), 200], 0
    while not all(merger.is_over for merger in mergers):
        rank, turn = chance.choice(ranks), turn + 1
        merger, others, is_last = mergers[rank], set(ranks) - {rank}, turn > 200
        if thaws_at[rank] < turn <= 200:
            merger.thaw("late")
            late[rank].lerp_(torch.ones(5000), 0.2)
            steps[rank] += 1
        if not merger.missing(others):
            merger.complete_round(others)
        if merger.may_send():
            delta = merger.next_delta(steps[rank], 0, is_last)
            for other in others:
                mergers[other].receive(rank, delta)
    for merger in mergers:
        merger.return_to_base()

    assert torch.equal(late[0], late[1]) and torch.equal(late[0], late[2])
    assert torch.allclose(late[0], torch.ones(5000), atol=0.05)


def test_a_nan_is_never_packed():
    weights = _weights()
    merger = WeightMerger(0, weights, {})
    weights[0][0, 0, 0, 0] = float("nan")

    with pytest.raises(NotFinite):
        merger.next_delta(1, 1, is_last=False)


@pytest.mark.parametrize(("paces", "help_"), [((), 1), ((1,), 1), ((1, 4), 0.25), ((2, 1, 2), 1)])
def test_the_others_help_is_their_speed_against_the_fastest(paces, help_):
    dealer = BatchDealer(3, range(4), 100)
    for rank, pace in enumerate(paces):
        dealer.receive(rank, BatchUpdate(pace, 0, [], []), now=0)

    assert dealer.help_for_the_fastest() == help_
