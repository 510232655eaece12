"""The ranks' dealers and a map's files, on made-up clocks and links."""

import io
import random
from collections import Counter, defaultdict, deque

import pytest

from nbdist.errors import NbdistError
from nbdist.features.map import folders, records
from nbdist.features.map.dealing import SILENT_TICKS, Dealer
from nbdist.features.map.records import Header
from nbdist.features.map.sweep import Sweep, SweepTicket, unheld_tickets
from nbdist.packing.payload import Packed

PATIENCE = 0.5


class Ranks:
    """What on_rank.py and peers.py do, as one generator for each rank, which yields its pauses."""

    def __init__(self, count, paces, cards=None, needs=None, on_result=lambda rank, task: None):
        self.now, self.claims, self.calls = 0.0, 0, []
        self.asleep, self.cut = set(), set()
        self.doubts = []  # What the survivors have asked the notebook.
        self.cards, self.needs = cards or dict.fromkeys(paces, 0), needs or {}
        self.dealers = {it: Dealer(it, list(paces), count, self.cards[it]) for it in paces}
        self._paces, self._on_result, self._links = paces, on_result, defaultdict(deque)
        self.due = dict.fromkeys(paces, 0.0)
        self._lives = {rank: self._live(rank, dealer) for rank, dealer in self.dealers.items()}

    def _tell(self, rank, claim):
        self.claims += 1
        for other in self.dealers.keys() - {rank}:
            self._links[rank, other].append(claim)

    def _live(self, rank, dealer):
        while not dealer.is_over:
            if claim := dealer.claim(self.now):
                self._tell(rank, claim)
            if not (claim and claim.hand):
                yield self._paces[rank] / 50 + 0.005
                continue
            deadline = self.now + PATIENCE
            while not dealer.is_answered and self.now < deadline:
                yield 0.005
            dealer.begin()
            done = 0
            for task in filter(dealer.holds, claim.hand):
                self.calls.append((rank, task))
                yield self._paces[rank]
                if self.needs.get(task, 0) <= self.cards[rank]:
                    self._on_result(rank, task)
                elif dealer.pass_on(task):
                    continue
                dealer.settle(task)
                done += 1
            if done:
                dealer.note_pace(done, done * self._paces[rank])
        self._tell(rank, dealer.leave())

    def deliver(self, chance=None):
        """Every message, or a random part of them."""
        for (sender, rank), link in list(self._links.items()):
            is_open = rank not in self.asleep and self.cut.isdisjoint((sender, rank))
            while is_open and link and (chance is None or chance.random() < 0.7):
                if answer := self.dealers[rank].hear(sender, link.popleft(), self.now):
                    self._links[rank, sender].append(answer)

    def step(self):
        rank = min(self.due, key=self.due.get)
        self.now = self.due[rank]
        try:
            self.due[rank] += 1 if rank in self.asleep else next(self._lives[rank])
        except StopIteration:
            del self.due[rank]

    def kill(self, rank):
        del self.due[rank]
        self.deliver()
        self.asleep.add(rank)
        for dealer in self.dealers.values():
            if hand := dealer.lose(rank):
                self.doubts.append((dealer, rank, hand))

    def answer(self, is_known=True):
        dealer, rank, hand = self.doubts.pop(0)
        dealer.release(rank, [it for it in hand if is_known and (rank, it) not in self.calls])

    def finish(self, chance=None):
        while self.due.keys() - self.asleep:
            self.step()
            self.deliver(chance)
        return self

    def times_run(self):
        return Counter(task for _, task in self.calls)


@pytest.mark.parametrize(("count", "seconds"), [(12, 60), (31, 1), (500, 0.02), (20_000, 2e-4)])
def test_unequal_ranks_give_their_summed_speed(count, seconds):
    ranks = Ranks(count, {0: seconds, 1: 3 * seconds}).finish()
    assert count * seconds * 0.75 / ranks.now >= 0.9
    assert ranks.times_run() == Counter(range(count))


def test_small_items_are_grouped():
    assert Ranks(10_000, {0: 1e-4, 1: 1e-4}).finish().claims < 50


def test_a_slow_rank_leaves_the_last_item_unless_the_other_is_overdue():
    fast, slow = (Dealer(rank, [0, 1], 4) for rank in (0, 1))
    for dealer, seconds in (fast, 1), (slow, 10):
        dealer.settle(*dealer.claim(0).hand)
        dealer.note_pace(1, seconds)
    claim = fast.claim(10)
    assert claim.hand == [2]
    slow.hear(0, claim, 10)
    assert slow.claim(10).hand == []
    assert slow.claim(12).hand == [3]


def test_a_sleeping_ranks_item_goes_to_the_others_only_at_the_end():
    ranks = Ranks(100, {0: 1, 1: 1, 2: 1})
    ranks.step()
    ranks.asleep.add(0)
    ranks.finish()
    assert ranks.times_run() == Counter(range(100))
    assert [task for _, task in ranks.calls][-1] == 0
    assert SILENT_TICKS < ranks.now < 100 / 2 + 3


def test_ranks_that_cannot_hear_each_other_repeat_nothing_before_all_is_done():
    ranks = Ranks(40, {0: 1, 1: 3})
    ranks.cut.add(1)
    while len(ranks.calls) < 40:
        ranks.step()
    assert ranks.times_run() == Counter(range(40))


def test_a_dead_ranks_item_is_given_to_nobody():
    ranks = Ranks(9, {0: 1, 1: 1, 2: 1})
    while (1, 1) not in ranks.calls:
        ranks.step()
        ranks.deliver()
    ranks.kill(1)
    assert ranks.finish().times_run() == Counter(range(9))


@pytest.mark.parametrize("seed", range(40))
def test_a_deadly_item_ends_one_rank_and_the_others_finish_its_hand(seed):
    chance = random.Random(seed)
    paces = {rank: chance.choice([0.01, 0.03, 2]) for rank in range(chance.randint(3, 4))}
    count = chance.randrange(2, 150)
    ranks, deadly, dead = Ranks(count, paces), chance.sample(range(count), 2), set()
    gives_up = seed % 4 == 0
    while ranks.due:
        assert ranks.now < 1000
        ranks.step()
        ranks.deliver()
        if ranks.calls and (last := ranks.calls[-1])[1] in deadly and last[0] not in dead:
            dead.add(last[0])
            ranks.kill(last[0])
        if ranks.doubts and chance.random() < 0.05:
            ranks.answer(is_known=not gives_up or chance.random() < 0.5)
    assert set(ranks.times_run().values()) == {1}
    assert gives_up or (len(dead), len(ranks.times_run())) == (2, count)


def test_what_does_not_fit_is_tried_once_on_the_largest_card():
    cards, needs = {0: 8, 1: 12, 2: 24}, {0: 10, 1: 30, 2: 30}
    calls = Ranks(6, dict.fromkeys(cards, 1), cards, needs).finish().calls
    tried = [[rank for rank, it in calls if it == task] for task in range(3)]
    assert tried == [[0, 2], [1, 2], [2]]
    assert Ranks(2, {0: 1, 1: 1}, {0: 800, 1: 801}, {0: 900}).finish().times_run()[0] == 1


@pytest.mark.parametrize("seed", range(30))
def test_claims_that_cross_never_run_an_item_twice(seed):
    chance = random.Random(seed)
    paces = {rank: chance.choice([0.01, 0.01, 0.03]) for rank in range(chance.randint(2, 5))}
    count = chance.randrange(1, 60)
    assert Ranks(count, paces).finish(chance).times_run() == Counter(range(count))


def new_sweep(count):
    sweep = Sweep(SweepTicket("ab-cd", "notebook", "results", count, "", 0))
    sweep.folder.mkdir()
    return sweep


def write_result(log, item, value):
    records.write(log, Header("result", [item]), Packed({"result": value}))


def result_of(item):
    return None if item % 5 == 0 else item * item


@pytest.mark.parametrize("seed", range(40))
def test_every_result_comes_once_and_in_order_whatever_happens(seed):
    chance = random.Random(seed)
    sweep, disks = new_sweep(chance.randrange(1, 50)), {}

    def fetch_some():
        for name, log in disks.items():
            with open(sweep.folder / name, "ab") as copy:
                copy.write(log.getvalue()[copy.tell() :][: chance.choice([7, 300, 10**6])])
        sweep.read()

    while wanted := sweep.untried():  # Each is a round, as with --rest.
        assert sweep.ticket.rounds < 100
        sweep.ticket.rounds += 1
        sweep.save(is_held=False)
        paces = {rank: chance.choice([0.2, 1, 3]) for rank in range(chance.randint(1, 4))}
        logs = {rank: io.BytesIO() for rank in paces}
        for rank, log in logs.items():
            log.write(records.FIRST_LINE)
            disks[folders.results_name(sweep.ticket.rounds, rank)] = log

        def keep(rank, task, logs=logs, wanted=wanted):
            write_result(logs[rank], wanted[task], result_of(wanted[task]))

        ranks, known = Ranks(len(wanted), paces, on_result=keep), dict(sweep.results)
        is_undisturbed = True
        while ranks.due.keys() - ranks.asleep:
            ranks.step()
            ranks.deliver(chance)
            event, rank = chance.random(), chance.choice(list(paces))
            if event < 0.002:  # Stop.
                is_undisturbed = False
                break
            if event < 0.004 and rank in ranks.due:  # A PC is lost, at times with its disk.
                ranks.kill(rank)
                if chance.random() < 0.5:
                    del disks[folders.results_name(sweep.ticket.rounds, rank)]
            elif event < 0.01 and rank in ranks.due:
                chance.choice([ranks.asleep, ranks.cut]).symmetric_difference_update({rank})
            elif event < 0.014:  # The notebook restarts.
                before, (sweep,) = sweep.results, map(Sweep, unheld_tickets())
                sweep.read()
                assert sweep.results == before
            elif event < 0.03:
                fetch_some()
            elif event < 0.05 and ranks.doubts:
                ranks.answer(is_known=chance.random() < 0.5)
            is_undisturbed &= not (ranks.asleep or ranks.cut)
        assert known.keys().isdisjoint(wanted[task] for task in ranks.times_run())
        if is_undisturbed:
            assert ranks.times_run() == Counter(range(len(wanted)))
        fetch_some()
    assert sweep.as_list() == list(map(result_of, range(sweep.ticket.count)))
    assert sweep.counts.total() == sweep.ticket.count


def test_a_spoilt_file_gives_the_results_before_the_damage_and_no_others():
    sweep, log, ends = new_sweep(2), io.BytesIO(), []
    log.write(records.FIRST_LINE)
    for item in range(2):
        write_result(log, item, f"result {item}")
        ends.append(log.tell())
    whole = log.getvalue()
    for at in range(len(records.FIRST_LINE), len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]
        for spoilt in whole[:at], whole[:at] + bytes(99), flipped:
            (sweep.folder / "1-0.results").write_bytes(spoilt)
            (sweep := Sweep(sweep.ticket)).read()
            assert sweep.results == ({0: "result 0"} if at >= ends[0] else {})


def test_a_newer_format_is_refused_and_left_alone():
    sweep = new_sweep(1)
    (sweep.folder / "1-0.results").write_bytes(b"nbdist map 2\nwhatever")
    with pytest.raises(NbdistError, match="newer nbdist"):
        sweep.read()
    sweep.ticket.version += 1
    sweep.save(is_held=False)
    assert unheld_tickets() == []
