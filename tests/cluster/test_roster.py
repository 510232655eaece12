import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from nbdist.cluster import roster_events as e
from nbdist.cluster.membership import Member
from nbdist.cluster.roster import RETRY_TICKS, Roster
from nbdist.protocol.frames import Held, Hello, Host
from nbdist.protocol.messages import REMOVED, Died
from nbdist.protocol.reports import Cell

DEATH = Died("exit status 1", "")
HAPPENINGS = [
    *("tick", "form", "form", "cut", "end", "die", "restart", "cell", "join"),
    *("grow", "newcomer", "remove", "revenant", "holder"),
]
_names = itertools.count()


def agent(host, procs=1, local=False, held=None):
    """A new process on that host, so a new name with the host's lasting key."""
    hello = Hello(Host(host, "Windows", "", "", "", ""), procs, None, held)
    return Member(b"%d" % next(_names), host.encode(), hello, local)


def holder(host, *ranks, last_cell=5):
    """A worker that has kept these ranks' variables through a restart of the notebook."""
    return agent(host, len(ranks), held=Held(ranks, (0,), last_cell, {}))


def formed(*hosts):
    roster, members = Roster(0, len(hosts)), [agent(host) for host in hosts]
    for member in members:
        roster.handle(e.Applied(member, invited=True))
    roster.handle(e.GroupWanted())
    roster.handle(e.FormingEnded())
    return roster, members


def states(roster):
    return [roster.membership.state(rank) for rank in range(roster.membership.size)]


def ticks_until_it_forms(roster, limit=1000):
    return next((tick for tick in range(1, limit) if roster.handle(e.Tick())), None)


def test_a_death_frees_the_cell_tells_the_survivors_and_heals():
    roster, _ = formed("a", "b", "c")
    roster.handle(e.CellBegan(cell := Cell(1, 7, (0, 1))))

    loss, form = roster.handle(e.KernelDied(1, DEATH))

    assert (loss.rank, loss.cell, loss.survivors, loss.is_news) == (1, cell, {0, 2}, True)
    assert form == e.FormGroup((0, 1, 2), frozenset())
    assert states(roster) == ["busy", "starting", "idle"]


def test_a_failed_heal_is_tried_again_less_and_less_often_and_then_on_request():
    roster, _ = formed("a", "b")
    roster.handle(e.RestartAsked((1,)))

    pauses = []
    for _ in range(len(RETRY_TICKS) + 1):
        roster.handle(e.FormingEnded("no answer"))
        pauses.append(ticks_until_it_forms(roster))

    assert pauses == [*RETRY_TICKS, None]
    assert states(roster) == ["idle", "dead"]
    assert roster.handle(e.GroupWanted()) == [e.FormGroup((0, 1), frozenset({1}))]


def test_a_pc_that_drops_out_again_while_the_group_heals_still_meets_the_replaced_rank():
    roster, (_, _, flaky) = formed("a", "b", "c")
    roster.handle(e.WentQuiet(flaky.id, 4))
    roster.handle(e.KernelDied(1, DEATH))
    roster.handle(e.FormingEnded())
    roster.handle(e.Returned(flaky.id))
    roster.handle(e.WentQuiet(flaky.id, 4))
    roster.handle(e.FormingEnded("rank 2 is gone"))
    ticks_until_it_forms(roster)
    roster.handle(e.FormingEnded())

    assert roster.handle(e.Returned(flaky.id))[-1] == e.FormGroup((0, 1, 2), frozenset())


def test_a_cut_that_heals_disturbs_nothing():
    roster, (first, _) = formed("a", "b")

    assert roster.handle(e.WentQuiet(first.id, 4)) == []
    assert states(roster) == ["gone", "idle"]
    assert [type(action) for action in roster.handle(e.Returned(first.id))] == [e.Readmit]
    assert states(roster) == ["idle", "idle"]


def test_a_restarted_worker_takes_its_old_rank_and_a_stranger_does_not():
    roster, (first, _) = formed("a", "b")
    roster.handle(e.WentQuiet(first.id, 4))

    (refusal,) = roster.handle(e.Applied(agent("stranger"), invited=False))
    actions = roster.handle(e.Applied(again := agent("a"), invited=False))

    assert "full" in refusal.reason
    assert list(map(type, actions)) == [e.HangUp, e.RankEnded, e.Admit, e.FormGroup]
    assert roster.membership.member_of(0).id == again.id


def test_a_cell_that_a_restarted_notebook_finds_keeps_its_rank_busy():
    roster, held = Roster(0, 1), Held((0,), (0,), 5, {0: (Cell(5, 3, (0,)),)})

    roster.handle(e.Applied(agent("a", held=held), invited=True))
    assert states(roster) == ["busy"]
    roster.handle(e.CellEnded(0, 4))
    assert states(roster) == ["busy"]
    roster.handle(e.CellEnded(0, 5))
    assert states(roster) == ["starting"]


def test_an_agent_that_comes_back_under_its_name_for_another_rank_leaves_no_seat_empty():
    roster, (first, second) = formed("a", "b")
    for member in (first, second):
        roster.handle(e.MemberLeft(member.id, "ended"))
    claimant = Member(first.id, first.key, Hello(first.host, 1, 1))
    roster.handle(e.Applied(claimant, invited=True))
    roster.handle(e.Applied(agent("c"), invited=True))

    assert [roster.membership.member_of(rank).host.name for rank in (0, 1)] == ["c", "a"]


@pytest.mark.parametrize("seed", range(200))
def test_machines_with_variables_get_their_own_ranks_in_any_order_of_arrival(seed):
    dice = random.Random(seed)
    owners = [f"pc{number}" for number in range(dice.randint(1, 3))] * dice.randint(1, 2)
    dice.shuffle(owners)
    coming = [
        holder(host, *(rank for rank, it in enumerate(owners) if it == host))
        for host in sorted(set(owners))
    ]
    for number in range(dice.randint(1, 3)):
        empty = agent(f"empty{number}", dice.randint(1, 2))
        claim = dice.choice([None, dice.randrange(len(owners))])
        coming.append(replace(empty, hello=Hello(empty.host, empty.hello.procs, claim)))
    arrivals = {member.id: dice.choice([0, 0, 1, 3, 20]) for member in coming}
    roster, invited = Roster(0, len(owners)), True

    for tick in range(30):
        for member in dice.sample(coming, len(coming)):
            if arrivals[member.id] <= tick and member.id not in roster.membership.members:
                roster.handle(e.Applied(member, invited))
        if invited and not roster.membership.ranks_in("gone"):
            invited = False
            roster.handle(e.GroupWanted())
        elif roster.membership.forming and (tick > 25 or dice.random() < 0.3):
            roster.handle(e.FormingEnded())
        roster.handle(e.Tick())

    assert list(roster.membership.host_names.values()) == owners
    assert set(states(roster)) == {"idle"}


def test_an_empty_machine_joins_those_with_variables_only_once_all_have_had_time_to_dial():
    roster, coming = Roster(0, 2), [agent("empty"), holder("b", 0)]

    for _ in range(7):
        for member in coming:
            assert roster.handle(e.Applied(member, invited=True)) == [e.KeepWaiting(member)]
        roster.handle(e.Tick())
    roster.handle(e.Applied(coming[0], invited=True))

    assert roster.membership.host_names == {0: "b", 1: "empty"}


@pytest.mark.parametrize("use", [e.CellBegan(Cell(1, 1, (0,))), e.VariablesArrived(0)])
def test_a_seat_that_was_used_is_kept_and_the_user_hears_once_who_is_left_out(use):
    (roster, _), late = formed("a"), holder("b", 0)
    roster.handle(use)

    refusal, notice = roster.handle(e.Applied(late, invited=False))

    assert "b still holds the variables of what was rank 0" in notice.text
    assert roster.handle(e.Applied(late, invited=False)) == [refusal]
    assert roster.membership.host_names == {0: "a"}


def test_the_cluster_grows_only_once_every_new_machine_is_there():
    roster, _ = formed("b")
    roster.handle(e.GrowthAsked(remote=2))

    roster.handle(e.Applied(agent("c"), invited=True))
    assert states(roster) == ["idle"]
    actions = roster.handle(e.Applied(agent("a"), invited=True))

    assert (actions[0], actions[-1]) == (e.Resized({0: 0}), e.FormGroup((0, 1, 2), frozenset()))
    assert list(roster.membership.host_names.values()) == ["b", "a", "c"]


def test_a_machine_that_was_removed_while_away_is_told_to_end_its_ranks():
    roster, (away, _) = formed("a", "b")
    roster.handle(e.WentQuiet(away.id, 4))
    roster.handle(e.RemovalAsked((0,)))
    assert roster.handle(e.RemovalDone())[0] == e.Resized({1: 0})

    back = Member(away.id, away.key, Hello(away.host, 1, None, Held((0,), (0,), 0, {})))

    assert roster.handle(e.Applied(back, invited=True)) == [e.TurnAway(back, REMOVED)]


def test_a_new_address_during_an_attempt_calls_for_another():
    roster, (first, _) = formed("a", "b")
    roster.handle(e.RestartAsked((1,)))
    roster.handle(e.MemberMoved(first.id, Host("a", "Windows", "", "", "10.0.0.9", "")))

    assert roster.handle(e.FormingEnded()) == [e.FormGroup((0, 1), frozenset())]
    assert roster.membership.hosts[0].address == "10.0.0.9"


def test_the_laptops_new_address_leaves_a_group_of_pcs_alone():
    roster, (first, _) = formed("a", "b")

    assert (
        roster.handle(e.MemberMoved(first.id, Host("a", "Windows", "", "", "", "10.0.0.9"))) == []
    )
    assert roster.membership.hosts[0].dialled == "10.0.0.9"


class World:
    """The machines around a roster. It knows which kernels have really met each other."""

    def __init__(self, dice):
        self.dice = dice
        self.procs = {f"pc{number}": dice.randint(1, 2) for number in range(3)}
        self.roster = Roster(1, sum(self.procs.values()))
        self.links = {}  # The members that were welcomed, and not hung up on.
        self.kernels = {}  # By rank: a number for each process.
        self.met = {}  # By kernel: those that it last formed a group with.
        self.attempt = None
        self.places = {}  # By kernel: its rank and the size, in the last attempt that it completed.
        self.cells = {}
        self.history = []
        self.apply(agent("laptop", local=True))
        for host, procs in self.procs.items():
            self.apply(agent(host, procs))
        self.tell(e.GroupWanted())
        self.end_attempt(succeed=True)

    @property
    def membership(self):
        return self.roster.membership

    def apply(self, member, invited=True):
        self.tell(e.Applied(member, invited))

    def tell(self, event):
        self.history.append(event)
        for action in self.roster.handle(event):
            self.obey(action)
        self.check()

    def obey(self, action):
        match action:
            case e.Admit(member):
                assert member.id not in self.links
                self.links[member.id] = member
            case e.HangUp(name):
                del self.links[name]
            case e.RankEnded(rank):
                assert action.cell == self.cells.pop(rank, None)
                self.kernels.pop(rank, None)
            case e.Resized(numbers):
                assert not self.cells
                assert list(numbers) == sorted(numbers)
                assert list(numbers.values()) == list(range(len(numbers)))
                self.kernels = {numbers[at]: it for at, it in self.kernels.items() if at in numbers}
            case e.FormGroup(ranks, fresh):
                assert self.attempt is None, "Two attempts at once."
                assert not self.membership.ranks_in("gone", among=ranks)
                for rank in ranks:
                    if rank in fresh or rank not in self.kernels:
                        assert not self.membership.seats[rank].formed, "That would cost variables."
                        self.kernels[rank] = next(_names)
                self.attempt = {self.kernels[rank]: (rank, self.membership.size) for rank in ranks}

    def end_attempt(self, succeed):
        attempt, self.attempt = self.attempt, None
        # A failure may come after the ranks have given up on the others, or before they have met.
        self.met |= dict.fromkeys(attempt, frozenset(attempt if succeed else ()))
        self.places |= attempt if succeed else {}
        self.tell(e.FormingEnded("" if succeed else "it failed"))

    def check(self):
        membership = self.membership
        places = [(seat.member, seat.slot) for seat in membership.seats if seat.member]
        assert len(places) == membership.size or not self.met
        assert max(Counter(places).values()) == 1
        assert {name for name, _ in places} == membership.members.keys()
        assert {it.id for it in membership.machines if not it.left} == self.links.keys()
        for name in self.links:
            member = membership.members[name]
            seats = [membership.seats[rank] for rank in member.ranks]
            assert [(it.member, it.slot) for it in seats] == [(name, at) for at in member.slots]
        for rank in membership.in_group:
            assert self.places[self.kernels[rank]] == (rank, membership.size)
        assert all(self.kernels.get(rank) in self.met for rank in membership.in_group)
        assert {at: it.cell for at, it in enumerate(membership.seats) if it.cell} == self.cells
        assert membership.forming == (self.attempt is not None)
        if self.met and not membership.forming and not membership.failure:
            assert not membership.ranks_in("starting", "dead")
            present = {self.kernels[rank] for rank in membership.ranks_in("idle", "busy")}
            assert all(present <= self.met[kernel] for kernel in present)

    def something_happens(self):
        dice, membership = self.dice, self.membership
        rank = dice.randrange(membership.size)
        member = membership.member_of(rank)
        host, procs = member.host.name, len(member.ranks)
        match dice.choice(HAPPENINGS):
            case "tick":
                self.tell(e.Tick())
            case "form" if self.attempt:
                self.end_attempt(succeed=dice.random() < 0.6)
            case "cut" if not member.left:
                self.tell(e.WentQuiet(member.id, 4) if member.present else e.Returned(member.id))
            case "end":
                self.tell(e.MemberLeft(member.id, "ended"))
            case "die" if member.present and rank in self.kernels:
                self.tell(e.KernelDied(rank, DEATH))
            case "restart" if member.present:
                self.tell(e.RestartAsked((rank,)))
            case "cell" if rank in self.cells:
                self.tell(e.CellEnded(rank, self.cells.pop(rank).id))
            case "cell" if idle := membership.ranks_in("idle"):
                cell = Cell(next(_names), 1, tuple(idle))
                self.cells |= dict.fromkeys(idle, cell)
                self.tell(e.CellBegan(cell))
            case "join":
                self.apply(agent(host, procs, member.local), invited=dice.random() < 0.3)
            case "grow":
                self.tell(e.GrowthAsked(dice.randrange(2), dice.randrange(3)))
            case "newcomer":
                self.apply(agent(f"pc{next(_names)}", dice.randint(1, 2)))
                if not membership.local_ranks:
                    self.apply(agent("laptop", local=True))
            case "holder":
                self.apply(holder(f"pc{next(_names)}", rank), invited=dice.random() < 0.3)
            case "revenant" if member.left and not member.local:
                self.apply(Member(member.id, member.key, member.hello))
            case "remove" if membership.size > len(leaving := {rank, *self.cells}):
                self.remove(leaving)

    def remove(self, ranks):
        kept = [it for at, it in sorted(self.kernels.items()) if at not in ranks]
        self.history.append(asked := e.RemovalAsked(tuple(ranks)))
        for action in self.roster.handle(asked):
            self.obey(action)
        resized, *others = self.roster.handle(e.RemovalDone())
        self.obey(resized)
        assert [it for _, it in sorted(self.kernels.items())] == kept
        for action in others:
            self.obey(action)
        self.check()

    def calm_down(self):
        self.tell(e.GrowthAsked())
        for member in self.membership.machines:
            if member.left:
                self.apply(agent(member.host.name, len(member.ranks), member.local), invited=False)
            elif not member.present:
                self.tell(e.Returned(member.id))
        for _ in range(max(RETRY_TICKS) + 1):
            while self.attempt:
                self.end_attempt(succeed=True)
            self.tell(e.Tick())


@pytest.mark.parametrize("seed", range(60))
def test_the_invariants_hold_on_any_schedule_and_the_cluster_heals_by_itself(seed):
    world = World(random.Random(seed))
    try:
        for _ in range(150):
            world.something_happens()
        world.calm_down()
    finally:
        print(*world.history, sep="\n")  # Shown if the test fails.

    assert set(states(world.roster)) <= {"idle", "busy"}
    assert not world.membership.failure
