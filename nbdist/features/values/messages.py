"""From the notebook to a rank."""

from nbdist.packing.layout import Layout
from nbdist.protocol.encoding import Request


class ExpectValue(Request[None], tag="values.expect"):
    transfer: int
    layout: Layout
    copies: int  # How many of this machine's ranks receive as much.


class UnpackValue(Request[None], tag="values.unpack"):
    transfer: int


class AssignValue(Request[None], tag="values.assign"):
    """Sent once every rank has unpacked, so that all of them change or none does."""

    transfer: int


class PackValue(Request[Layout], tag="values.pack"):
    transfer: int
    name: str
