"""Who is in the cluster at one instant, and what each rank is doing. Immutable, for any thread."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from nbdist.protocol.frames import Hello, Host
from nbdist.protocol.reports import Cell

MemberId = bytes  # An agent's name on the link. It lasts as long as the agent's process.
Seat = tuple[MemberId | None, int]  # A member and one of its slots. It outlasts a rank's number.
RankState = Literal["gone", "busy", "idle", "starting", "dead"]


@dataclass(frozen=True)
class Member:
    """One agent, and so one machine's share of the ranks."""

    id: MemberId
    key: bytes
    hello: Hello
    local: bool = False
    ranks: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()  # Its kernel for each of those. A slot outlasts a rank's number.
    away_ticks: int | None = None  # While it is out of reach: for how long it has been silent.
    left: bool = False  # Its process has ended. It keeps its seats until another takes them.

    @property
    def host(self) -> Host:
        return self.hello.host

    @property
    def present(self) -> bool:
        return self.away_ticks is None and not self.left

    def rank_at(self, slot: int) -> int | None:
        """None for a kernel that has been removed."""
        return self.ranks[self.slots.index(slot)] if slot in self.slots else None


@dataclass(frozen=True)
class RankSeat:
    """One rank. Its number is its position among the seats."""

    member: MemberId | None = None
    slot: int = 0  # Which of that member's kernels.
    formed: int = 0  # The last attempt at forming that its kernel completed. 0: not in the group.
    fresh: bool = False  # Its kernel is to be replaced, even though it runs.
    cell: Cell | None = None  # The one that it runs, or that it waits to begin.
    queued: tuple[Cell, ...] = ()  # Those after that one.
    outdated: bool = False  # Its kernel's group is from before the cluster grew or shrank.

    @property
    def in_group(self) -> bool:
        return bool(self.formed) and not self.outdated

    @property
    def cells(self) -> tuple[Cell, ...]:
        return (self.cell, *self.queued) if self.cell else ()

    def with_cells(self, cells: Iterable[Cell]) -> "RankSeat":
        ordered = sorted(cells, key=lambda cell: cell.id)
        return replace(self, cell=ordered[0] if ordered else None, queued=tuple(ordered[1:]))


@dataclass(frozen=True)
class Membership:
    seats: tuple[RankSeat, ...]
    members: Mapping[MemberId, Member] = field(default_factory=dict)
    applicants: tuple[Hello, ...] = ()  # Admitted, and waiting for the other machines.
    forming: bool = False
    failure: str = ""  # Why the group last failed to form, until it has formed.
    growing: bool = False  # More ranks are wanted, and have no seats yet.
    resizes: int = 0  # Rank numbers from before this last changed are void.

    @property
    def size(self) -> int:
        return len(self.seats)

    def state(self, rank: int) -> RankState:
        """Only an idle rank can take a cell."""
        seat = self.seats[rank]
        if seat.member is None or not self.members[seat.member].present:
            return "gone"
        if seat.cell:
            return "busy"
        if seat.in_group:
            return "idle"
        return "starting" if self.forming or not self.failure else "dead"

    def ranks_in(self, *states: RankState, among: Iterable[int] | None = None) -> list[int]:
        ranks = range(self.size) if among is None else among
        return [rank for rank in ranks if self.state(rank) in states]

    @cached_property
    def in_group(self) -> frozenset[int]:
        """The ranks that have met the others, whether or not they are in reach now."""
        return frozenset(rank for rank, seat in enumerate(self.seats) if seat.in_group)

    def seat_of(self, rank: int) -> Seat:
        return self.seats[rank].member, self.seats[rank].slot

    @property
    def with_variables(self) -> frozenset[int]:
        """Those in the group. Until it has formed, those that kept an earlier notebook's."""
        return self.in_group or frozenset(
            rank
            for member in self.members.values()
            for rank, slot in zip(member.ranks, member.slots, strict=True)
            if member.present and member.hello.held and slot in member.hello.held.used
        )

    def member_of(self, rank: int) -> Member:
        member = self.seats[rank].member
        assert member is not None, f"Rank {rank} has never had a machine."
        return self.members[member]

    @property
    def machines(self) -> list[Member]:
        """The members, in the order of their ranks."""
        return sorted(self.members.values(), key=lambda member: member.ranks)

    @property
    def local_ranks(self) -> tuple[int, ...]:
        return next((member.ranks for member in self.members.values() if member.local), ())

    @cached_property
    def hosts(self) -> Mapping[int, Host]:
        seated = [rank for rank, seat in enumerate(self.seats) if seat.member is not None]
        return {rank: self.member_of(rank).host for rank in seated}

    @cached_property
    def host_names(self) -> Mapping[int, str]:
        return {rank: host.name for rank, host in self.hosts.items()}
