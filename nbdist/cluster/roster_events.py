"""What the roster is told, and what it asks for in return."""

from collections.abc import Mapping

from msgspec import Struct

from nbdist.cluster.attendance import Member, MemberId
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import Died
from nbdist.protocol.reports import Cell


class Event(Struct, frozen=True):
    """Something that has happened, or that the user has asked for."""


class Applied(Event):
    """An agent that is not a member said Hello. It repeats that each tick until it is seated."""

    member: Member
    invited: bool  # `%dist_init` is waiting for machines.


class WentQuiet(Event):
    member: MemberId
    ticks: int


class Returned(Event):
    member: MemberId


class MemberMoved(Event):
    """A member's address has changed, or the one by which it reaches the notebook."""

    member: MemberId
    host: Host


class MemberLeft(Event):
    """An agent has ended, and its ranks with it."""

    member: MemberId
    how: str


class KernelDied(Event):
    rank: int
    death: Died


class RestartAsked(Event):
    ranks: tuple[int, ...]


class GrowthAsked(Event):
    """Add so many ranks, all at once, when their machines have come. Zeros call that off."""

    local: int = 0
    remote: int = 0


class RemovalAsked(Event):
    """End these ranks. `RemovalDone` follows at once, so listeners get their old numbers."""

    ranks: tuple[int, ...]


class RemovalDone(Event):
    """Take their seats away, and number the other ranks again."""


class GroupWanted(Event):
    """The user is waiting, so form the group now if any rank in reach needs that."""


class FormingEnded(Event):
    failure: str = ""


class CellBegan(Event):
    cell: Cell


class CellEnded(Event):
    rank: int
    cell: int


class VariablesArrived(Event):
    """Outside a cell, as by a push."""

    rank: int


class Tick(Event):
    """A second has passed, with the laptop awake."""


class Action(Struct, frozen=True):
    """What the server and its listeners must do, or know."""


class Admit(Action):
    member: Member


class Readmit(Action):
    member: Member


class KeepWaiting(Action):
    member: Member


class TurnAway(Action):
    member: Member
    reason: str


class HangUp(Action):
    member: MemberId
    how: str


class RankEnded(Action):
    """A rank's kernel has ended, and its variables with it."""

    rank: int
    member: Member
    slot: int
    death: Died
    cell: Cell | None  # The one that it was running.
    survivors: frozenset[int]  # Those that may be waiting for it.
    is_news: bool  # It was neither asked for, nor a kernel that failed to join.


class Resized(Action):
    """The cluster has grown or shrunk. No rank is running a cell, and removed ones have ended."""

    numbers: Mapping[int, int]  # By its old number, the new one of each rank that stays.
    size: int


class FormGroup(Action):
    """Start these ranks' kernels if need be, and join them. Answer with `FormingEnded`."""

    ranks: tuple[int, ...]
    fresh: frozenset[int]


class Notify(Action):
    text: str  # For the user.
