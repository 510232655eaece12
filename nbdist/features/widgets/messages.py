"""Between the notebook and a rank."""

from typing import Literal

from nbdist.protocol.encoding import Request


class CommMessage(Request[None], tag="output.comm"):
    """One of Jupyter's comm messages, in either direction. Answered once it is handled."""

    kind: Literal["comm_open", "comm_msg", "comm_close"]
    json: bytes  # Its content, metadata, and the header of the browser's message behind it.
    buffers: list[bytes]
