"""Who is in the cluster and what each rank is doing: events in, actions out. Pure.

Invariants, after every event:

- No two seats share a member's slot, and a member is forgotten when it has no seat. A seat that
  has had a member always has one.
- The size changes only while no rank that stays runs a cell. Those ranks keep their order, and
  are out of the group until they have formed it at the new size.
- A rank is in the group only while the kernel that completed an attempt at forming still lives.
- A kernel's end is reported once, and frees its rank of its cells.
- A machine that holds variables is never refused while enough seats belong to machines with none.
- One attempt at forming runs at a time.
- Once the group has formed, no rank in reach stays behind the others: either an attempt is
  running, or one is due, or the retries are used up and `failure` says why.
"""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from nbdist.cluster import admission
from nbdist.cluster import roster_events as e
from nbdist.cluster.diagnosis import Advice, describe_replacement
from nbdist.cluster.membership import Member, MemberId, Membership, RankSeat
from nbdist.cluster.planning import advertised_addresses
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import REMOVED, Died

# Few, because a kernel that dies as it starts would otherwise be restarted for ever.
RETRY_TICKS = (2, 5, 15, 60)
_APPLICANT_TICKS = 3
_REDIAL_TICKS = 7  # By then, every worker in reach has dialled a restarted notebook.


class Roster:
    def __init__(self, local: int, remote: int, advice: Advice | None = None) -> None:
        self._advice = advice or Advice()
        self._local = local  # Until the local agent has been seated.
        self._seats = [RankSeat()] * (local + remote)
        self._members: dict[MemberId, Member] = {}
        self._applicants: dict[MemberId, tuple[Member, int]] = {}  # With when it last spoke.
        self._growth = e.GrowthAsked()
        self._leaving: tuple[int, ...] = ()
        self._removed: set[MemberId] = set()  # They may still run the kernels of removed ranks.
        self._empty: set[MemberId] = set()  # Workers that came with no variables, and got none.
        self._latecomers: dict[MemberId, Member] = {}  # They take seats when the attempt ends.
        self._left_out: set[MemberId] = set()  # The user knows that their variables have no seat.
        self._resizes = 0
        self._now = 0
        self._has_formed = False
        self._attempts = 0
        self._is_void = False  # Sizes or addresses have changed since the latest attempt began.
        self._joining: set[int] | None = None  # The running attempt's ranks that still live.
        self._due: int | None = None  # When to look whether the group needs forming.
        self._retries = 0
        self._failure = ""
        self.membership = Membership(tuple(self._seats))

    def handle(self, event: e.Event) -> list[e.Action]:
        actions = [*self._react(event), *self._form_if_due()]
        self.membership = Membership(
            tuple(self._seats),
            dict(self._members),
            tuple(member.hello for member, _ in self._applicants.values() if not member.local),
            forming=self._joining is not None,
            failure=self._failure,
            growing=self._growth != e.GrowthAsked(),
            resizes=self._resizes,
        )
        return actions

    def _react(self, event: e.Event) -> list[e.Action]:
        match event:
            case e.CellBegan(cell):
                assert cell.after or not any(self._seats[rank].cell for rank in cell.ranks)
                assert self.membership.ranks_in("idle", "busy", among=cell.ranks) == [*cell.ranks]
                for rank in cell.ranks:
                    self._seats[rank] = self._seats[rank].with_cells(
                        [*self._seats[rank].cells, cell]
                    )
                self._empty -= {self._seats[rank].member for rank in cell.ranks}
            case e.VariablesArrived(rank):
                self._empty -= {self._seats[rank].member}
            case e.CellEnded(rank, cell_id):
                seat = self._seats[rank]
                self._seats[rank] = seat.with_cells(it for it in seat.cells if it.id != cell_id)
            case e.Applied(member, invited):
                return self._on_application(member, invited)
            case e.WentQuiet(name, ticks):
                self._members[name] = replace(self._members[name], away_ticks=ticks)
            case e.Returned(name):
                self._members[name] = replace(self._members[name], away_ticks=None)
                self._heal()
                return [e.Readmit(self._members[name])]
            case e.MemberMoved(name, host):
                self._on_move(self._members[name], host)
            case e.MemberLeft(name, how):
                self._applicants.pop(name, None)
                self._latecomers.pop(name, None)
                return self._retire(name, how)
            case e.KernelDied(rank, death):
                if self._seats[rank].formed:
                    self._heal()
                how = f"died with {death.how}. {describe_replacement(self._advice)}"
                return [self._end_rank(rank, structs.replace(death, how=how))]
            case e.RestartAsked(ranks):
                self._want_group()
                return [
                    self._end_rank(rank, Died("was restarted", ""), asked=True) for rank in ranks
                ]
            case e.GrowthAsked():
                self._growth = event
                self._applicants.clear()
                return self._seat_applicants() if event.local else []
            case e.RemovalAsked(ranks):
                return self._dismiss(ranks)
            case e.RemovalDone():
                return self._close_ranks()
            case e.GroupWanted():
                self._want_group()
            case e.FormingEnded(failure):
                self._on_forming_ended(failure)
                late, self._latecomers = self._latecomers.values(), {}
                return [it for member in late for it in self._seat_latecomer(member)]
            case e.Tick():
                self._now += 1
                for name, (_, spoke) in list(self._applicants.items()):
                    if self._now - spoke > _APPLICANT_TICKS:
                        del self._applicants[name]
                if self.membership.growing:  # A machine that held it up may have come back.
                    return self._seat_applicants()
        return []

    # Coming and going.

    def _on_application(self, member: Member, invited: bool) -> list[e.Action]:
        if member.id in self._removed and member.hello.held:
            return [e.TurnAway(member, REMOVED)]
        if member.local and self._local:
            ranks, self._local = range(self._local), 0
            return self._seat(member, ranks, ranks)
        if (member.local or not invited) and (former := self._former_self(member)):
            return self._seat(member, former.ranks, former.slots)
        self._applicants[member.id] = member, self._now
        queued = {name: it.hello for name, (it, _) in self._applicants.items() if not it.local}
        refusals = admission.refusals(self._vacancies() if invited else [], queued)
        for name in refusals:  # The others hear why at their next Hello.
            del self._applicants[name]
        if member.id not in refusals:
            return self._seat_applicants() or [e.KeepWaiting(member)]
        if actions := self._seat_latecomer(member):
            return actions
        actions = [e.TurnAway(member, refusals[member.id])]
        if admission.held_ranks(member.hello) and not invited and member.id not in self._left_out:
            self._left_out.add(member.id)
            actions.append(e.Notify(admission.describe_left_out(member.hello)))
        return actions

    def _seat_latecomer(self, member: Member) -> list[e.Action]:
        """In the place of machines that have no variables, if it has some."""
        empty = [rank for rank, seat in enumerate(self._seats) if seat.member in self._empty]
        if not (ranks := admission.take_over(empty, member.hello)):
            return []
        if self._joining is not None:  # Ending a rank now would fail the attempt, and `%dist_init`.
            self._latecomers[member.id] = member
            return [e.KeepWaiting(member)]
        news = admission.describe_take_over(member.hello, ranks, self.membership.host_names)
        actions = self._end_ranks(ranks)
        for rank in ranks:
            self._seats[rank] = RankSeat()
        return [*actions, *self._seat(member, ranks, _slots_of(member)), e.Notify(news)]

    def _on_move(self, member: Member, host: Host) -> None:
        """Forming again would tear down a --plain group in mid-cell, so only if a rank moves."""
        before = self.membership
        hosts = {**before.hosts, **dict.fromkeys(member.ranks, host)}
        self._members[member.id] = replace(member, hello=structs.replace(member.hello, host=host))
        unmoved = {rank: it.address for rank, it in before.hosts.items()}
        if before.local_ranks or advertised_addresses(hosts, ()) != unmoved:
            self._is_void = True
            self._heal()

    def _vacancies(self) -> list[int]:
        """The ranks that other machines may take."""
        local = self.membership.local_ranks or range(self._local)
        first_new = len(self._seats) + self._growth.local
        gone = [rank for rank in self.membership.ranks_in("gone") if rank not in local]
        return [*gone, *range(first_new, first_new + self._growth.remote)]

    def _seat_applicants(self) -> list[e.Action]:
        """All of them, or none."""
        growth, vacant, size = self._growth, self._vacancies(), len(self._seats)
        applicants = {name: member for name, (member, _) in self._applicants.items()}
        queued = {name: member.hello for name, member in applicants.items() if not member.local}
        own = next((it for it in (self._members | applicants).values() if it.local), None)
        if not admission.fills(vacant, queued.values()):
            return []
        # A group with an empty machine in a missing one's place would break the others' cell.
        is_mixed = len({bool(admission.held_ranks(it)) for it in queued.values()}) > 1
        if is_mixed and self._now < _REDIAL_TICKS:
            return []
        if growth != e.GrowthAsked():
            if any(seat.cell for seat in self._seats) or (growth.local and own is None):
                return []
            self._seats += [RankSeat()] * (growth.local + growth.remote)
        self._applicants.clear()
        self._growth = e.GrowthAsked()
        actions: list[e.Action] = []
        if own and growth.local:
            actions += self._add_kernels(own, range(size, size + growth.local))
        for name, ranks in admission.assign(vacant, queued).items():
            actions += self._seat(applicants[name], ranks, _slots_of(applicants[name]))
        if len(self._seats) > size:
            actions.insert(0, self._resized({rank: rank for rank in range(size)}))
        return actions

    def _add_kernels(self, own: Member, ranks: range) -> list[e.Action]:
        slots = sorted(set(range(len(own.slots) + len(ranks))).difference(own.slots))[: len(ranks)]
        if own.id not in self._members:
            return self._seat(own, ranks, slots)
        for rank, slot in zip(ranks, slots, strict=True):
            self._seats[rank] = RankSeat(own.id, slot, fresh=True)  # A removed one may linger.
        self._match_members_to_seats()
        return []

    def _former_self(self, newcomer: Member) -> Member | None:
        """The member whose ranks a restarted agent may take back without being invited."""
        if newcomer.local:
            return next((member for member in self._members.values() if member.local), None)
        hello = newcomer.hello
        gone = [
            member
            for member in self._members.values()
            if member.key == newcomer.key
            and not member.present
            and hello.held is None
            and hello.procs in (member.hello.procs, len(member.ranks))
            and hello.first_rank in (None, member.hello.first_rank, member.ranks[0])
        ]
        former = min(gone, key=lambda member: member.host != hello.host, default=None)
        if former and max(former.slots) >= hello.procs:
            return replace(former, slots=tuple(range(len(former.ranks))))
        return former

    def _seat(self, member: Member, ranks: Sequence[int], slots: Sequence[int]) -> list[e.Action]:
        actions: list[e.Action] = []
        how = f"lost its worker. {describe_replacement(self._advice)}"
        for rank in ranks:
            actions += self._retire(self._seats[rank].member, how)
        if member.id in self._members:
            self._rename_former_self(member.id)
        held = member.hello.held
        for rank, slot in zip(ranks, slots, strict=True):
            cells = (*held.unreported.get(slot, ()), *held.waiting.get(slot, ())) if held else ()
            self._seats[rank] = RankSeat(member.id, slot).with_cells(cells)
        self._members[member.id] = member
        self._removed.discard(member.id)
        self._applicants.pop(member.id, None)
        self._latecomers.pop(member.id, None)
        self._empty.discard(member.id)
        if not member.local and not admission.held_ranks(member.hello):
            self._empty.add(member.id)
        self._match_members_to_seats()
        self._heal()
        return [*actions, e.Admit(self._members[member.id])]

    def _rename_former_self(self, name: MemberId) -> None:
        """An agent that was given up for lost may come back under its old name, for other ranks."""
        ghost = name
        while ghost in self._members:
            ghost += b"'"
        self._members[ghost] = replace(self._members.pop(name), id=ghost)
        self._seats = [replace(it, member=ghost) if it.member == name else it for it in self._seats]

    def _match_members_to_seats(self) -> None:
        held: dict[MemberId, dict[int, int]] = {}
        for rank, seat in enumerate(self._seats):
            if seat.member is not None:
                held.setdefault(seat.member, {})[rank] = seat.slot
        self._members = {
            name: replace(self._members[name], ranks=tuple(slots), slots=tuple(slots.values()))
            for name, slots in held.items()
        }

    def _retire(self, name: MemberId | None, how: str) -> list[e.Action]:
        if name not in self._members or self._members[name].left:
            return []
        self._members[name] = replace(self._members[name], left=True)
        ranks = self._members[name].ranks
        return [e.HangUp(name, how), *(self._end_rank(rank, Died(how, "")) for rank in ranks)]

    def _end_rank(self, rank: int, death: Died, asked: bool = False) -> e.RankEnded:
        seat = self._seats[rank]
        assert seat.member is not None
        self._seats[rank] = RankSeat(seat.member, seat.slot, fresh=asked or seat.fresh)
        if self._joining:
            self._joining.discard(rank)
        survivors = [at for at, it in enumerate(self._seats) if seat.in_group and it.in_group]
        is_news = not asked and bool(seat.formed or not self._has_formed)
        member = self._members[seat.member]
        return e.RankEnded(rank, member, seat.slot, death, seat.cell, frozenset(survivors), is_news)

    # Shrinking, and what it shares with growing.

    def _dismiss(self, ranks: tuple[int, ...]) -> list[e.Action]:
        assert 0 < len(ranks) < len(self._seats)
        assert all(rank in ranks for rank, seat in enumerate(self._seats) if seat.cell)
        self._leaving = ranks
        return self._end_ranks(ranks)

    def _end_ranks(self, ranks: Sequence[int]) -> list[e.Action]:
        actions: list[e.Action] = []
        for member in list(self._members.values()):
            if member.left:
                continue
            if set(ranks).issuperset(member.ranks):
                self._members[member.id] = replace(member, left=True)
                self._removed.add(member.id)
                actions += [e.HangUp(member.id, "was removed"), e.TurnAway(member, REMOVED)]
            ended = [rank for rank in member.ranks if rank in ranks]
            actions += [self._end_rank(rank, Died("was removed", ""), asked=True) for rank in ended]
        return actions

    def _close_ranks(self) -> list[e.Action]:
        staying = [rank for rank in range(len(self._seats)) if rank not in self._leaving]
        self._seats, self._leaving = [self._seats[rank] for rank in staying], ()
        self._applicants.clear()
        self._match_members_to_seats()
        return [self._resized({old: new for new, old in enumerate(staying)})]

    def _resized(self, numbers: dict[int, int]) -> e.Resized:
        self._seats = [replace(seat, outdated=bool(seat.formed)) for seat in self._seats]
        self._resizes += 1
        self._is_void = True
        if self._joining:
            self._joining.clear()
        self._want_group()
        return e.Resized(numbers)

    # Forming the group.

    def _heal(self) -> None:
        if self._has_formed:  # Until then, `%dist_init` says when.
            self._want_group()

    def _want_group(self) -> None:
        self._due, self._retries = self._now, 0

    def _form_if_due(self) -> list[e.Action]:
        if self._joining is not None or self._leaving or self._due is None or self._due > self._now:
            return []
        self._due = None
        ranks = self._present()
        latest = -1 if self._is_void else self._attempts or -1
        if all(self._seats[rank].formed == latest for rank in ranks):
            return []
        # Counted at its start: even an attempt that fails makes its ranks give up on the absent.
        self._attempts += 1
        self._joining, self._is_void = set(ranks), False
        return [e.FormGroup(ranks, frozenset(rank for rank in ranks if self._seats[rank].fresh))]

    def _on_forming_ended(self, failure: str) -> None:
        joined, self._joining = self._joining or set(), None
        self._failure = failure
        if not failure:
            self._has_formed = True
            for rank in joined:
                self._seats[rank] = replace(
                    self._seats[rank], formed=self._attempts, fresh=False, outdated=False
                )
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


def _slots_of(applicant: Member) -> Sequence[int]:
    return applicant.hello.slots or range(applicant.hello.procs)
