"""What a new process is told by the one that starts it."""

import os

import msgspec
from msgspec import Struct

VARIABLE = "NBDIST_LAUNCH"


class LocalAgentLaunch(Struct):
    """For the notebook's own agent, on its standard input."""

    address: str
    port: int
    notebook_key: bytes
    secret: bytes
    procs: int
    gpus: list[int] | None
    device: str
    scratch: bytes  # For its temporary files. It ends by being killed, so the notebook clears up.


class Launch(Struct):
    """For a rank, in its environment."""

    endpoint: str  # The agent's loopback socket.
    token: str  # A secret, and the rank's name on that socket.
    slot: int
    device: str
    gpu: int | None
    crash_file: str = ""  # Where a crash leaves its Python stack.
    print_file: str = ""  # For its PrintBuffer.

    @property
    def inbound(self) -> bytes:
        return f"{self.token}<".encode()

    @property
    def outbound(self) -> bytes:
        return f"{self.token}>".encode()

    @property
    def marker(self) -> bytes:
        """Written to both native streams at a cell's end, so the agent knows it has read all."""
        return b"\0" + self.token[:8].encode() + b"\1"

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    @classmethod
    def from_environment(cls) -> "Launch":
        return msgspec.json.decode(os.environ.pop(VARIABLE), type=cls)
