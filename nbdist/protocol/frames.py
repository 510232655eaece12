"""What crosses the link between the notebook and an agent: [protocol, header, payload].

The first part never changes its form, so any two releases can tell that they differ.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import zmq
from msgspec import Meta, Struct

from nbdist.net.delivery import Data, Sync
from nbdist.protocol.reports import Cell

PROTOCOL = b"nbdist/1"
DEFAULT_PORT = 12356
MAX_FRAME_BYTES = 32 * 2**20
MAX_RANKS = 1024
TICK_SECONDS = 1.0

Name = Annotated[str, Meta(max_length=4096)]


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
    unreported: dict[int, Cell]  # By slot: cells still running, or whose end nobody heard.


class Hello(Struct, tag=True):
    host: Host
    procs: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    first_rank: int | None = None
    held: Held | None = None


class Queued(Struct, tag=True):
    """There is a seat, but other machines are still to come."""


class Welcome(Struct, tag=True):
    """Starts the frame's epoch, in which both sides count from zero."""


class Refused(Struct, tag=True):
    reason: str


class Stranger(Struct, tag=True):
    """The notebook does not know the frame's epoch, so the agent must say Hello."""


class Ping(Struct, tag=True):
    sent: float


class Pong(Struct, tag=True):
    sent: float
    clock: float


class Goodbye(Struct, tag=True):
    pass


Header = Hello | Queued | Welcome | Refused | Stranger | Ping | Pong | Goodbye | Data | Sync

_decoder = msgspec.msgpack.Decoder(tuple[int, Header])


class OtherProtocol(Exception):
    def __init__(self, theirs: bytes) -> None:
        super().__init__(
            f"The notebook speaks {theirs[:40].decode(errors='replace')} and this machine "
            f"{PROTOCOL.decode()}: install the same nbdist release on both."
        )


def encode(epoch: int, header: Header, payload: bytes = b"") -> list[bytes]:
    return [PROTOCOL, msgspec.msgpack.encode((epoch, header)), payload]


def decode(parts: Sequence[zmq.Frame]) -> tuple[int, Header, memoryview]:
    """Raises OtherProtocol, or ValueError for anything malformed."""
    check_protocol(parts)
    _, header, payload = parts
    try:
        return *_decoder.decode(header.buffer), payload.buffer
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def check_protocol(parts: Sequence[zmq.Frame]) -> None:
    if parts[0].bytes != PROTOCOL:
        raise OtherProtocol(parts[0].bytes)
