"""What the roster is told, and what it asks for in return."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.cluster.attendance import Member, MemberId
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import Died
from nbdist.protocol.reports import Cell

# Events.


@dataclass(frozen=True)
class Applied:
    """An agent that is not a member said Hello. It repeats that each tick until it is seated."""

    member: Member
    invited: bool  # `%dist_init` is waiting for machines.


@dataclass(frozen=True)
class WentQuiet:
    member: MemberId
    ticks: int


@dataclass(frozen=True)
class Returned:
    member: MemberId


@dataclass(frozen=True)
class MemberMoved:
    """A member's address has changed, or the one by which it reaches the notebook."""

    member: MemberId
    host: Host


@dataclass(frozen=True)
class MemberLeft:
    """An agent has ended, and its ranks with it."""

    member: MemberId
    how: str


@dataclass(frozen=True)
class KernelDied:
    rank: int
    death: Died


@dataclass(frozen=True)
class RestartAsked:
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class GrowthAsked:
    """Add so many ranks, all at once, when their machines have come. Zeros call that off."""

    local: int = 0
    remote: int = 0


@dataclass(frozen=True)
class RemovalAsked:
    """End these ranks. `RemovalDone` follows at once, so listeners get their old numbers."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class RemovalDone:
    """Take their seats away, and number the other ranks again."""


@dataclass(frozen=True)
class GroupWanted:
    """The user is waiting, so form the group now if any rank in reach needs that."""


@dataclass(frozen=True)
class FormingEnded:
    failure: str = ""


@dataclass(frozen=True)
class CellBegan:
    cell: Cell


@dataclass(frozen=True)
class CellEnded:
    rank: int
    cell: int


@dataclass(frozen=True)
class VariablesArrived:
    """Outside a cell, as by a push."""

    rank: int


@dataclass(frozen=True)
class Tick:
    """A second has passed, with the laptop awake."""


Event = (
    Applied
    | WentQuiet
    | Returned
    | MemberMoved
    | MemberLeft
    | KernelDied
    | RestartAsked
    | GrowthAsked
    | RemovalAsked
    | RemovalDone
    | GroupWanted
    | FormingEnded
    | CellBegan
    | CellEnded
    | VariablesArrived
    | Tick
)

# Actions.


@dataclass(frozen=True)
class Admit:
    member: Member


@dataclass(frozen=True)
class Readmit:
    member: Member


@dataclass(frozen=True)
class KeepWaiting:
    member: Member


@dataclass(frozen=True)
class TurnAway:
    member: Member
    reason: str


@dataclass(frozen=True)
class HangUp:
    member: MemberId
    how: str


@dataclass(frozen=True)
class RankEnded:
    """A rank's kernel has ended, and its variables with it."""

    rank: int
    member: Member
    slot: int
    death: Died
    cell: Cell | None  # The one that it was running.
    survivors: frozenset[int]  # Those that may be waiting for it.
    is_news: bool  # It was neither asked for, nor a kernel that failed to join.


@dataclass(frozen=True)
class Resized:
    """The cluster has grown or shrunk. No rank is running a cell, and removed ones have ended."""

    numbers: Mapping[int, int]  # By its old number, the new one of each rank that stays.
    size: int


@dataclass(frozen=True)
class FormGroup:
    """Start these ranks' kernels if need be, and join them. Answer with `FormingEnded`."""

    ranks: tuple[int, ...]
    fresh: frozenset[int]


@dataclass(frozen=True)
class Notify:
    text: str  # For the user.


Action = (
    Admit | Readmit | KeepWaiting | TurnAway | HangUp | RankEnded | Resized | FormGroup | Notify
)
