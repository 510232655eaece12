"""Who is in the cluster and what each rank is doing: events in, actions out. Pure.

Invariants, after every event:

- A seat has at most one member, and no two seats share a member's slot. A member that has not left
  has a seat for each of its slots, and a member is forgotten when it has no seat.
- A rank is in the group only while the kernel that completed an attempt at forming still lives.
- A kernel's end is mourned once, and frees its rank of its cell.
- One attempt at forming runs at a time.
- Once the group has formed, no rank in reach stays behind the others: either an attempt is
  running, or one is due, or the retries are used up and `failure` says why.
"""

from dataclasses import replace

from nbdist.cluster import admission
from nbdist.cluster import roster_events as e
from nbdist.cluster.attendance import Attendance, Member, MemberId, RankSeat
from nbdist.protocol.messages import Died

# Few, because a kernel that dies as it starts would otherwise be restarted for ever.
RETRY_TICKS = (2, 5, 15, 60)
_APPLICANT_TICKS = 3
_REPLACED = "A fresh, empty kernel takes its place; the other ranks keep their variables"


class Roster:
    def __init__(self, local: int, remote: int) -> None:
        self._local = local
        self._seats = [RankSeat()] * (local + remote)
        self._members: dict[MemberId, Member] = {}
        self._applicants: dict[MemberId, tuple[Member, int]] = {}  # With when it last spoke.
        self._now = 0
        self._has_formed = False
        self._attempts = 0
        self._joining: set[int] | None = None  # The running attempt's ranks that still live.
        self._due: int | None = None  # When to look whether the group needs forming.
        self._retries = 0
        self._failure = ""
        self.attendance = Attendance(tuple(self._seats))

    def handle(self, event: e.Event) -> list[e.Action]:
        actions = [*self._react(event), *self._form_if_due()]
        self.attendance = Attendance(
            tuple(self._seats),
            dict(self._members),
            tuple(member.hello for member, _ in self._applicants.values()),
            forming=self._joining is not None,
            failure=self._failure,
        )
        return actions

    def _react(self, event: e.Event) -> list[e.Action]:
        match event:
            case e.CellBegan(cell):
                assert self.attendance.ranks_in("idle", among=cell.ranks) == list(cell.ranks)
                for rank in cell.ranks:
                    self._seats[rank] = replace(self._seats[rank], cell=cell)
            case e.CellEnded(rank, cell_id):
                if (running := self._seats[rank].cell) and running.id == cell_id:
                    self._seats[rank] = replace(self._seats[rank], cell=None)
            case e.Applied(member, invited):
                return self._on_application(member, invited)
            case e.WentQuiet(name, ticks):
                self._members[name] = replace(self._members[name], away_ticks=ticks)
            case e.Returned(name):
                self._members[name] = replace(self._members[name], away_ticks=None)
                self._heal()
                return [e.Readmit(self._members[name])]
            case e.MemberLeft(name, how):
                self._applicants.pop(name, None)
                return self._retire(name, how)
            case e.KernelDied(rank, death):
                if self._seats[rank].formed:
                    self._heal()
                death = Died(f"died with {death.how}. {_REPLACED}", death.last_output)
                return [self._mourn(rank, death)]
            case e.RestartAsked(ranks):
                self._want_group()
                return [self._mourn(rank, Died("was restarted", ""), asked=True) for rank in ranks]
            case e.GroupWanted():
                self._want_group()
            case e.FormingEnded(failure):
                self._on_forming_ended(failure)
            case e.Tick():
                self._now += 1
                for name, (_, spoke) in list(self._applicants.items()):
                    if self._now - spoke > _APPLICANT_TICKS:
                        del self._applicants[name]
        return []

    # Coming and going.

    def _on_application(self, member: Member, invited: bool) -> list[e.Action]:
        if member.local:
            return self._seat(member, tuple(range(self._local)))
        if not invited and (ranks := self._former_ranks(member)):
            return self._seat(member, ranks)
        remote = range(self._local, len(self._seats))
        vacant = self.attendance.ranks_in("gone", among=remote) if invited else []
        self._applicants.pop(member.id, None)
        queued = {name: it.hello for name, (it, _) in self._applicants.items()}
        if reason := admission.refusal(vacant, queued.values(), member.hello):
            return [e.TurnAway(member, reason)]
        self._applicants[member.id], queued[member.id] = (member, self._now), member.hello
        if sum(hello.procs for hello in queued.values()) < len(vacant):
            return [e.KeepWaiting(member)]
        return [
            action
            for name, ranks in admission.assign(vacant, queued).items()
            for action in self._seat(self._applicants.pop(name)[0], ranks)
        ]

    def _former_ranks(self, newcomer: Member) -> tuple[int, ...]:
        """Those that a restarted worker may take back without being invited."""
        hello = newcomer.hello
        gone = [
            member
            for member in self._members.values()
            if member.key == newcomer.key
            and not member.present
            and hello.held is None
            and hello.procs == len(member.ranks)
            and hello.first_rank in (None, member.ranks[0])
        ]
        former = min(gone, key=lambda member: member.host != hello.host, default=None)
        return former.ranks if former else ()

    def _seat(self, member: Member, ranks: tuple[int, ...]) -> list[e.Action]:
        actions: list[e.Action] = []
        for rank in ranks:
            actions += self._retire(self._seats[rank].member, f"lost its worker. {_REPLACED}")
        # An agent that was given up for lost may come back under its old name, for other ranks.
        self._seats = [RankSeat() if seat.member == member.id else seat for seat in self._seats]
        cells = member.hello.held.unreported if member.hello.held else {}
        for slot, rank in enumerate(ranks):
            self._seats[rank] = RankSeat(member.id, slot, cell=cells.get(slot))
        seated = {seat.member for seat in self._seats}
        self._members = {name: it for name, it in self._members.items() if name in seated}
        member = self._members[member.id] = replace(member, ranks=ranks)
        self._heal()
        return [*actions, e.Admit(member)]

    def _retire(self, name: MemberId | None, how: str) -> list[e.Action]:
        if name not in self._members or self._members[name].left:
            return []
        self._members[name] = replace(self._members[name], left=True)
        ranks = self._members[name].ranks
        return [e.HangUp(name, how), *(self._mourn(rank, Died(how, "")) for rank in ranks)]

    def _mourn(self, rank: int, death: Died, asked: bool = False) -> e.Mourn:
        seat = self._seats[rank]
        assert seat.member is not None
        self._seats[rank] = RankSeat(seat.member, seat.slot, fresh=asked or seat.fresh)
        if self._joining:
            self._joining.discard(rank)
        survivors = [at for at, other in enumerate(self._seats) if seat.formed and other.formed]
        is_news = not asked and bool(seat.formed or not self._has_formed)
        member = self._members[seat.member]
        return e.Mourn(rank, member, seat.slot, death, seat.cell, frozenset(survivors), is_news)

    # Forming the group.

    def _heal(self) -> None:
        if self._has_formed:  # Until then, `%dist_init` says when.
            self._want_group()

    def _want_group(self) -> None:
        self._due, self._retries = self._now, 0

    def _form_if_due(self) -> list[e.Action]:
        if self._joining is not None or self._due is None or self._due > self._now:
            return []
        self._due = None
        ranks = self._present()
        if all(self._seats[rank].formed == (self._attempts or -1) for rank in ranks):
            return []
        # Counted at its start: even an attempt that fails makes its ranks give up on the absent.
        self._attempts += 1
        self._joining = set(ranks)
        return [e.FormGroup(ranks, frozenset(rank for rank in ranks if self._seats[rank].fresh))]

    def _on_forming_ended(self, failure: str) -> None:
        joined, self._joining = self._joining or set(), None
        self._failure = failure
        if not failure:
            self._has_formed = True
            for rank in joined:
                self._seats[rank] = replace(self._seats[rank], formed=self._attempts, fresh=False)
            self._want_group()  # A kernel may have died meanwhile.
        elif self._has_formed and self._due is None and self._retries < len(RETRY_TICKS):
            self._due = self._now + RETRY_TICKS[self._retries]
            self._retries += 1

    def _present(self) -> tuple[int, ...]:
        return tuple(
            rank
            for rank, seat in enumerate(self._seats)
            if seat.member is not None and self._members[seat.member].present
        )
