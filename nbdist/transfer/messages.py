"""A feature's own request opens a transfer, under a random id. These three do the rest."""

from nbdist.protocol.encoding import Message, Request


class ReadChunk(Request[memoryview], tag="transfer.read"):
    transfer: int
    offset: int
    size: int


class WriteChunk(Request[int | None], tag="chunk.write"):
    """Has a family of its own, so that no read or drop waits in its lane."""

    transfer: int
    offset: int
    data: memoryview


class DropTransfer(Message, tag="transfer.drop"):
    transfer: int


TransferMessage = ReadChunk | WriteChunk | DropTransfer
