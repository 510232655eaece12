"""Which connection leads to each peer, on the mesh's one ROUTER socket. All need the mesh's lock.

A pair may have three: one dialled by each rank, and one through the relay. A `PeerHello` on any
of them makes both ranks use it, and repeat there whatever is unacknowledged.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import zmq
from msgspec.structs import replace

from nbdist.group.rules.liveness import Liveness
from nbdist.group.rules.messages import MESH_PROTOCOL, PeerHello
from nbdist.group.transport.mesh_delivery import MeshDelivery
from nbdist.group.transport.tunnel import Tunnel
from nbdist.protocol.reports import Peer

# A plain integer: pyzmq's enums cost microseconds each time that they are combined.
_MORE = int(zmq.SNDMORE | zmq.DONTWAIT)
_send = zmq.backend.Socket.send


@dataclass(eq=False)
class Dial:
    """A connection that this rank makes. ZeroMQ makes it again whenever it breaks."""

    endpoint: str
    route: bytes
    is_up: bool = False


@dataclass(eq=False)
class Link:
    peer: Peer
    dial: Dial
    liveness: Liveness
    delivery: MeshDelivery = field(default_factory=MeshDelivery)
    accepted: bytes | None = None  # The route of the connection that the peer made.
    tunnel: Tunnel | None = None
    tunnel_dial: Dial | None = None
    tunnelled: bytes | None = None  # The route through the relay, whichever rank dialled.
    is_relayed: bool = False  # The route last used was that one.
    route: bytes | None = None  # The one in use.
    heard: bool = False  # Since `liveness` was last told.
    challenge: int = 0  # The number of the frame whose acknowledgement proves the peer alive.
    is_probing: bool = False
    closed: bool = False  # For good: it said goodbye, or was removed.
    lost: bool = False  # Taken for gone, until it is heard again.

    def update_liveness(self, now: float) -> None:
        if self.heard:
            self.heard = False
            self.liveness.on_heard(now)
        if self.delivery.acknowledged >= self.challenge:
            self.liveness.on_proof_of_life()


class Links:
    on_found: Callable[[int], None]

    def __init__(self, router: zmq.Socket, rank: int, host: str, address: str) -> None:
        self.by_rank: dict[int, Link] = {}
        self.by_route: dict[bytes, Link] = {}
        self.touched = False  # Whether the socket must be drained.
        self.disturbances = 0  # Counts what may have broken other connections to the peers too.
        self._router = router
        self._route_numbers = itertools.count()
        self._ports: dict[str, int] = {}
        router.router_mandatory = True
        router.sndhwm = router.rcvhwm = 0
        router.reconnect_ivl, router.reconnect_ivl_max = 20, 500
        # No heartbeats: a cut must only stall a connection.
        router.connect_timeout = router.handshake_ivl = 5000
        router.zap_domain = b"nbdist"
        public, router.curve_secretkey = zmq.curve_keypair()
        self.own = Peer(rank, host, address, self._listen(address), public, protocol=MESH_PROTOCOL)

    def _listen(self, address: str) -> int:
        """On the same port as before if it can, which is where this machine's ranks will look."""
        # A socket's options are copied at each bind and connect, so it can be server and client.
        router = self._router
        if address not in self._ports:
            self.touched = True
            router.ipv6, router.curve_server = ":" in address, True
            try:
                router.bind(_endpoint(address, next(iter(self._ports.values()), "*")))
            except zmq.ZMQError:
                router.bind(_endpoint(address, "*"))
            bound = router.getsockopt_string(zmq.LAST_ENDPOINT)
            self._ports[address] = int(bound.rpartition(":")[2])
        return self._ports[address]

    def open(self) -> list[Link]:
        return [link for link in self.by_rank.values() if not link.closed]

    def add(self, peer: Peer) -> None:
        dial = self._dial(peer.address, peer.port, peer.key)
        link = Link(peer, dial, Liveness(time.monotonic()))
        self.by_rank[peer.rank] = self.by_route[dial.route] = link

    def remove(self, rank: int) -> None:
        if link := self.by_rank.pop(rank, None):
            self.by_route = {route: to for route, to in self.by_route.items() if to is not link}
            self.let_go(link)
            self.close_tunnel(link)
            self._end_dial(link.dial)

    def let_go(self, link: Link) -> None:
        """Write no more. The connections stay, for the last acknowledgement to get through."""
        link.closed, link.route, link.delivery = True, None, MeshDelivery()
        if link.tunnel:
            link.tunnel.stop_meeting()

    def _dial(self, address: str, port: int, key: bytes) -> Dial:
        dial = Dial(_endpoint(address, port), b"to%d" % next(self._route_numbers))
        router = self._router
        router.ipv6 = ":" in address
        router.curve_publickey, router.curve_serverkey = self.own.key, key
        router.connect_routing_id = dial.route
        router.connect(dial.endpoint)
        self.touched = True
        return dial

    def _end_dial(self, dial: Dial) -> None:
        self.by_route.pop(dial.route, None)
        endpoint, dial.endpoint, dial.is_up = dial.endpoint, "", False
        with contextlib.suppress(zmq.ZMQError):  # It was ended before.
            self._router.disconnect(endpoint)
        self.touched = True

    # Writing.

    def write(self, link: Link, frame: bytes) -> bool:
        return link.route is not None and self._write_on(link, link.route, frame)

    def _write_on(self, link: Link, route: bytes, frame: bytes) -> bool:
        self.touched = True
        try:
            _send(self._router, route, _MORE)
        except zmq.ZMQError:
            self._on_closure(link, route)
            return False
        _send(self._router, frame)
        return True

    def ping(self, link: Link) -> None:
        self.write(link, link.delivery.numbered(None))

    def acknowledge(self, link: Link) -> None:
        self.write(link, link.delivery.unnumbered())

    def _use(self, link: Link, route: bytes | None, greet: bool) -> None:
        link.route = route
        if route is None:
            return
        link.is_relayed = route == link.tunnelled
        hello = PeerHello(self.own, link.is_relayed) if greet else None
        for frame in [link.delivery.unnumbered(hello), *link.delivery.backlog]:
            if link.route != route or not self.write(link, frame):
                break

    def _use_the_best(self, link: Link) -> None:
        direct = link.dial.route if link.dial.is_up else link.accepted
        self._use(link, direct or link.tunnelled, greet=True)

    # Connections that come and go.

    def on_hello(self, route: bytes, hello: PeerHello) -> None:
        if not (link := self._with_key(hello.peer.key)):
            return
        self.redirect(hello.peer)
        if route not in self.by_route:
            if route.startswith(b"to"):  # A dial that has been ended.
                return
            former = link.tunnelled if hello.is_relayed else link.accepted
            self.by_route.pop(former or b"", None)
            self.by_route[route] = link
            if hello.is_relayed:
                self._on_tunnel_up(link, route)
            else:
                link.accepted = route
        self._use(link, route, greet=False)

    def _with_key(self, key: bytes) -> Link | None:
        return next((link for link in self.open() if link.peer.key == key), None)

    def on_event(self, endpoint: str, is_up: bool) -> bool:
        """A handshake has ended well, or a connection has closed. False if it is no dial's."""
        for link in self.open():
            for dial in (link.dial, link.tunnel_dial):
                if dial and dial.endpoint == endpoint:
                    self._on_dial_event(link, dial, is_up)
                    return True
        return False

    def _on_dial_event(self, link: Link, dial: Dial, is_up: bool) -> None:
        if is_up:
            dial.is_up = link.heard = True
            if dial is link.tunnel_dial:
                self._on_tunnel_up(link, dial.route)
            self.find(link)
            self._use(link, dial.route, greet=True)
            return
        if dial.is_up:
            self._on_closure(link, dial.route)
        if dial is link.tunnel_dial:  # Its port served once.
            self._end_dial(dial)

    def find(self, link: Link) -> None:
        if link.lost:
            link.lost = False
            self.on_found(link.peer.rank)

    def check_accepted(self) -> None:
        """ZeroMQ does not say which accepted connection has closed, but it refuses to write."""
        for link in self.open():
            for route in filter(None, (link.accepted, link.tunnelled)):
                self._write_on(link, route, link.delivery.unnumbered())

    def _on_closure(self, link: Link, route: bytes) -> None:
        now = time.monotonic()
        link.update_liveness(now)
        link.liveness.on_closure(now)
        link.delivery.numbered(None)
        link.challenge = link.delivery.sent
        self.disturbances += 1
        if route == link.dial.route:
            link.dial.is_up = False
        else:
            self.by_route.pop(route, None)
            link.accepted = None if route == link.accepted else link.accepted
            link.tunnelled = None if route == link.tunnelled else link.tunnelled
        self._use_the_best(link)  # Even if this rank was not using that route: the peer may be.

    def dial_again(self, link: Link) -> None:
        """Give up this rank's own connection, which may be stalled, for a new one."""
        was_in_use = link.route == link.dial.route
        self._end_dial(link.dial)
        link.dial = self._dial(link.peer.address, link.peer.port, link.peer.key)
        self.by_route[link.dial.route] = link
        self.disturbances += 1
        if was_in_use:
            self._use_the_best(link)

    # New addresses.

    def move_to(self, address: str) -> None:
        old = self.own
        self.own = replace(old, address=address, port=self._listen(address), moves=old.moves + 1)
        for link in self.open():
            if link.peer.address == old.address:
                link.peer = replace(link.peer, address=address)
            self._start_afresh(link)

    def redirect(self, peer: Peer) -> None:
        """News of a move comes by several ways, so it is counted."""
        if (link := self._with_key(peer.key)) and peer.moves > link.peer.moves:
            link.peer = peer
            self._start_afresh(link)

    def _start_afresh(self, link: Link) -> None:
        link.liveness.on_new_address()
        self.dial_again(link)
        if link.tunnel:
            link.tunnel.start_again()

    # The relay.

    def dial_tunnel(self, link: Link, address: str, port: int) -> None:
        if link.tunnel_dial:
            self._end_dial(link.tunnel_dial)
        link.tunnel_dial = self._dial(address, port, link.peer.key)
        self.by_route[link.tunnel_dial.route] = link

    def _on_tunnel_up(self, link: Link, route: bytes) -> None:
        """The direct connections are stalled. A new one's handshake will show when that ends."""
        self.by_route.pop(link.accepted or b"", None)
        link.tunnelled, link.accepted = route, None
        self.dial_again(link)

    def close_tunnel(self, link: Link) -> None:
        if link.tunnel:
            link.tunnel.close()
        if link.tunnel_dial:
            self._end_dial(link.tunnel_dial)
        link.tunnel = link.tunnel_dial = link.tunnelled = None


def _endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
