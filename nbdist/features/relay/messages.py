"""From a rank to the notebook."""

from nbdist.protocol.encoding import Message, Request
from nbdist.protocol.reports import Peer, RelayTicket


class GetTicket(Request[RelayTicket], tag="relay.get_ticket"):
    """The rank cannot reach `other`. They meet at the relay if that one asks too."""

    own: Peer
    other: Peer


class Moved(Message, tag="relay.moved"):
    """The rank listens somewhere else. The notebook tells all ranks."""

    peer: Peer


class Lost(Message, tag="relay.lost"):
    """The ranks that this one takes for gone, whenever those change."""

    ranks: list[int]
