"""What the roster is told, and what it asks for in return."""

from collections.abc import Mapping

from msgspec import Struct

from nbdist.cluster.membership import Member, MemberId
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import Died
from nbdist.protocol.reports import Cell


class Event(Struct, frozen=True):
    """Something that has happened, or that the user has asked for."""


class Applied(Event, frozen=True):
    """An agent that is not a member said Hello. It repeats that each tick until it is seated."""

    member: Member
    invited: bool  # `%dist_init` is waiting for machines.


class WentQuiet(Event, frozen=True):
    member: MemberId
    ticks: int


class Returned(Event, frozen=True):
    member: MemberId


class MemberMoved(Event, frozen=True):
    """A member's address has changed, or the one by which it reaches the notebook."""

    member: MemberId
    host: Host


class MemberLeft(Event, frozen=True):
    """An agent has ended, and its ranks with it."""

    member: MemberId
    how: str


class KernelDied(Event, frozen=True):
    rank: int
    death: Died


class RestartAsked(Event, frozen=True):
    ranks: tuple[int, ...]


class GrowthAsked(Event, frozen=True):
    """Add so many ranks, all at once, when their machines have come. Zeros call that off."""

    local: int = 0
    remote: int = 0


class RemovalAsked(Event, frozen=True):
    """End these ranks. `RemovalDone` follows at once, so listeners get their old numbers."""

    ranks: tuple[int, ...]


class RemovalDone(Event, frozen=True):
    """Take their seats away, and number the other ranks again."""


class GroupWanted(Event, frozen=True):
    """The user is waiting, so form the group now if any rank in reach needs that."""


class FormingEnded(Event, frozen=True):
    failure: str = ""


class CellBegan(Event, frozen=True):
    """Or it was queued, if it has `after`."""

    cell: Cell


class CellEnded(Event, frozen=True):
    rank: int
    cell: int


class VariablesArrived(Event, frozen=True):
    """Outside a cell, as by a push."""

    rank: int


class Tick(Event, frozen=True):
    """A second has passed, with the laptop awake."""


class Action(Struct, frozen=True):
    """What the server and its listeners must do, or know."""


class Admit(Action, frozen=True):
    member: Member


class Readmit(Action, frozen=True):
    member: Member


class KeepWaiting(Action, frozen=True):
    member: Member


class TurnAway(Action, frozen=True):
    member: Member
    reason: str


class HangUp(Action, frozen=True):
    member: MemberId
    how: str


class RankEnded(Action, frozen=True):
    """A rank's kernel has ended, and its variables with it."""

    rank: int
    member: Member
    slot: int
    death: Died
    cell: Cell | None  # The one that it was running.
    survivors: frozenset[int]  # Those that may be waiting for it.
    is_news: bool  # It was neither asked for, nor a kernel that failed to join.


class Resized(Action, frozen=True):
    """The cluster has grown or shrunk. No rank is running a cell, and removed ones have ended."""

    numbers: Mapping[int, int]  # By its old number, the new one of each rank that stays.


class FormGroup(Action, frozen=True):
    """Start these ranks' kernels if need be, and join them. Answer with `FormingEnded`."""

    ranks: tuple[int, ...]
    fresh: frozenset[int]


class Notify(Action, frozen=True):
    text: str  # For the user.
