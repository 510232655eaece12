"""Everything that one rank says to another. Ranks are global, except for `Signature.root`."""

from typing import Literal

from msgspec import Struct

from nbdist.protocol.reports import Peer

MESH_PROTOCOL = 3  # Raised by any change to these messages.

# Names one operation on all of its ranks: (queue, cell id, position in that queue and cell).
Key = tuple[str, int, int]
NO_CELL = -1  # Stands for the cell id in calls from the user's own threads.

Spec = tuple[str, tuple[int, ...]]  # A tensor's dtype and shape.
# What a rank gives to, or takes from, each member. A single entry applies to all of them.
Shares = tuple[tuple[Spec, ...], ...]


class Fault(Struct, frozen=True, array_like=True):
    """Why an operation cannot complete. For "abandoned", `text` is a clause, not a sentence."""

    kind: Literal["mismatch", "deadlock", "abandoned"]
    text: str
    ranks: tuple[int, ...] = ()  # Those whose fault it is.
    advice: str = ""


class Signature(Struct, frozen=True, array_like=True):
    """The part of a collective call that the other members must agree with."""

    kind: str
    root: int | None
    reduction: str
    gives: Shares
    takes: Shares
    sparse: Spec | None = None  # A sparse rank takes whatever the others give.


class Need(Struct, frozen=True, array_like=True):
    """An operation that cannot start until all of `ranks` act, or any one of them."""

    key: Key
    ranks: tuple[int, ...]
    any_one: bool
    operation: str
    where: str


class _Message(Struct, array_like=True, gc=False):
    pass


class Record(_Message, tag="record"):
    """A rank has reached a collective."""

    key: Key
    signature: Signature
    where: str
    gloo: str | None  # The state of this rank's Gloo group; None if it uses none.
    payload: list[bytearray] | None  # The addressee's share, if it is small.
    callback: str = ""


class SendOffer(_Message, tag="offer"):
    """A rank has reached a send."""

    key: Key
    group: str
    tag: int
    cell: int
    spec: Spec
    where: str
    payload: bytearray | None


class Accept(_Message, tag="accept"):
    """A recv has matched the offer."""

    key: Key
    wants_data: bool


class Echo(_Message, tag="echo"):
    """Once its answer is here, so is all that the other rank had sent before."""

    is_answer: bool = False


class Chunk(_Message, tag="chunk"):
    """The next piece of a large transfer."""

    key: Key
    data: bytearray


class StoreValue(_Message, tag="store_value"):
    """A rendezvous entry of this operation's Gloo group, or how a transfer over it ended."""

    key: Key
    name: str
    value: bytes


class Failed(_Message, tag="failed"):
    """The sender has given the operation up."""

    key: Key
    fault: Fault
    skip: bool = False  # Its position is void: the others' calls move on to the next.


class Confirm(_Message, tag="confirm"):
    """The sender has every record of this call from threads, and still stands by its own."""

    key: Key


class CellStopped(_Message, tag="stopped"):
    """That cell was stopped, which ends the communication of the threads that it started."""

    cell: int
    fault: Fault


class Left(_Message, tag="left"):
    """The sender will start nothing more in that cell."""

    cell: int
    fault: Fault


class Probe(_Message, tag="probe"):
    """The sender has been blocked for a while, and asks for a `ProbeReply`."""

    cell: int
    wait: int


class ProbeReply(_Message, tag="status"):
    """What the sender is doing in the probed cell."""

    wait: int
    left: Fault | None
    needs: tuple[Need, ...]  # Empty unless nothing can happen there until one of these is met.
    sent: tuple[int, ...]  # Messages to and from each rank so far, without probes and statuses.
    seen: tuple[int, ...]


class Verdict(_Message, tag="verdict"):
    """These operations of the addressee are part of a deadlock."""

    keys: tuple[Key, ...]
    fault: Fault


class PeerHello(_Message, tag="hello"):
    """Opens a connection: send everything that is unacknowledged again, this way."""

    peer: Peer  # The sender, who may have moved.
    is_relayed: bool


class ChannelPage(_Message, tag="page"):
    """A page of a message on one of a cell's channels, or the fault that ends the channel."""

    cell: int
    channel: int
    data: bytes = b""
    more: bool = False
    fault: Fault | None = None


class Heartbeat(_Message, tag="heartbeat"):
    """A sign of life, with the ranks whose messages the sender no longer reads in that cell."""

    cell: int
    gone: tuple[int, ...] = ()
    wants_answer: bool = False


class Notice(_Message, tag="notice"):
    """A message of `protocol/encoding.py`, for `notices.py`."""

    packed: bytes


class Bye(_Message, tag="bye"):
    """The sender is closing, with all of its operations finished."""


Message = (
    Record
    | SendOffer
    | Accept
    | Echo
    | Chunk
    | StoreValue
    | Failed
    | Confirm
    | CellStopped
    | Left
    | Probe
    | ProbeReply
    | Verdict
    | ChannelPage
    | Heartbeat
    | Notice
    | PeerHello
    | Bye
)
