"""What crosses the link between the notebook and an agent: [protocol, header, payload].

The first part never changes its form, so any two releases can tell that they differ.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from nbdist.protocol.reports import Cell
from nbdist.protocol.text import encode_escaping

PROTOCOL = b"nbdist/3"
DEFAULT_PORT = 12356
# For notebooks that name none. They skip those that a user would be likeliest to name.
AUTOMATIC_PORTS = (DEFAULT_PORT, *range(12380, 12394, 2))
MAX_FRAME_BYTES = 32 * 2**20
MAX_RANKS = 1024
TICK_SECONDS = 1.0

# The reason for a refusal on which an agent makes way for a new one.
DISPLACED = "Another notebook, or another nbdist, now listens at this port."

Name = Annotated[str, Meta(max_length=4096)]


def ports_served_with(port: int | None) -> tuple[int, ...]:
    """Those of the notebooks that a worker serves if it was given `port`."""
    return AUTOMATIC_PORTS if port is None or port in AUTOMATIC_PORTS else (port,)


def port_range(port: int) -> tuple[int, int]:
    """The first and the last that a firewall must let such a worker reach."""
    ports = ports_served_with(port)
    return ports[0], ports[-1] + 1


class Host(Struct, frozen=True):
    name: Name
    system: Name
    python: Name  # The interpreter that a firewall rule must name.
    folder: Name
    address: Name  # How the other ranks should reach it.
    dialled: Name  # How it reached the notebook.


class Held(Struct, frozen=True):
    """What an agent still has from an earlier notebook."""

    ranks: tuple[int, ...]
    used: tuple[int, ...]  # The slots whose kernels may hold variables.
    last_cell: int
    # By slot: the cells that are still running, or whose end nobody heard; and the queued ones.
    unreported: dict[int, tuple[Cell, ...]]
    waiting: dict[int, tuple[Cell, ...]] = {}


class Hello(Struct, tag="hello"):
    host: Host
    procs: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    first_rank: int | None = None
    held: Held | None = None
    slots: tuple[int, ...] = ()  # Those of the held ranks.
    notebook: Name = ""  # These two from the `CodeOffer` that the agent was started for.
    digest: Name = ""


class Queued(Struct, tag="queued"):
    """There is a seat, but other machines are still to come."""


class Welcome(Struct, tag="welcome"):
    """Starts the frame's epoch, in which both sides count from zero."""

    local: bool = False  # The notebook started this agent, so no network lies between them.


class Refused(Struct, tag="refused"):
    reason: str


class Stranger(Struct, tag="stranger"):
    """The notebook does not know the frame's epoch, so the agent must say Hello."""


class Ping(Struct, tag="ping"):
    sent: float


class Pong(Struct, tag="pong"):
    sent: float
    clock: float
    address: Name  # These two as in `Host`: either machine may get a new address.
    dialled: Name


class Goodbye(Struct, tag="goodbye"):
    pass


class Withdraw(Struct, tag="withdraw"):
    """The notebook has given these calls up. If this is lost, their answers merely arrive."""

    calls: list[int]


class Data(Struct, tag="data"):
    """A piece of a payload. Offsets count the bytes of all the pieces of an epoch."""

    offset: int
    acknowledged: int
    lane: Name
    first: bool
    last: bool


class Sync(Struct, tag="sync"):
    sent: int
    acknowledged: int
    missing: bool


Header = (
    Hello | Queued | Welcome | Refused | Stranger | Ping | Pong | Goodbye | Withdraw | Data | Sync
)

_decoder = msgspec.msgpack.Decoder(tuple[int, Header])


class OtherProtocol(Exception):
    def __init__(self, theirs: bytes) -> None:
        super().__init__(
            f"The notebook speaks {theirs[:40].decode(errors='replace')} and this machine "
            f"{PROTOCOL.decode()}: install the same nbdist release on both."
        )


def encode(
    epoch: int, header: Header, payload: bytes | memoryview = b""
) -> list[bytes | memoryview]:
    return [PROTOCOL, encode_escaping((epoch, header)), payload]


def decode(parts: Sequence[memoryview]) -> tuple[int, Header, memoryview]:
    """Raises OtherProtocol, or ValueError for anything malformed."""
    if parts[0] != PROTOCOL:
        raise OtherProtocol(bytes(parts[0]))
    _, header, payload = parts
    try:
        return *_decoder.decode(header), payload
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
