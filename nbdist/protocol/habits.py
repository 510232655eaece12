"""The messages behind completion, the debugger and widgets."""

from typing import Literal

from msgspec import Struct


class Complete(Struct):
    """Answered with a list of `Suggestion`."""

    code: str
    cursor: int


class Suggestion(Struct, array_like=True):
    start: int
    end: int
    text: str
    type: str
    signature: str


class Inspect(Struct):
    """Answered with the help for the name at the cursor, by MIME type."""

    code: str
    cursor: int
    detail: int


class ClaimDebugger(Struct):
    """Answered with the one rank that stops at `place` in this cell."""

    place: str


class CommMessage(Struct):
    """One of Jupyter's comm messages, in either direction. A rank's is answered once handled."""

    kind: Literal["comm_open", "comm_msg", "comm_close"]
    json: bytes  # Its content, metadata, and the header of the browser's message behind it.
    buffers: list[bytes]
