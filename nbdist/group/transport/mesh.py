"""The encrypted connections between the ranks, and the lock that guards the whole group.

One ROUTER socket both listens and dials. Any thread may use it, inside `with mesh:`. A thread that
waits for a message reads the socket itself (`pause`), so a small collective needs no hand-off; the
mesh's own thread reads only when nobody else does. ZeroMQ signals a socket once for any number of
messages, so whoever has touched the socket drains it before letting go of the lock.
"""

import contextlib
import itertools
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist.errors import CollectiveError
from nbdist.group.rules.messages import MESH_PROTOCOL, Bye, Hello, Message
from nbdist.group.transport.mesh_delivery import MeshDelivery, decode_frame
from nbdist.net.bell import Bell
from nbdist.net.gate import Gate
from nbdist.protocol.reports import Peer

WINDOW = 4 << 20  # Large transfers keep at most this many unacknowledged bytes per peer.
_BUSY_TICK = 0.02
_IDLE_TICK = 0.1

# Plain integers: pyzmq's enums cost microseconds each time that they are combined.
_POLLIN, _EVENTS, _MORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.SNDMORE | zmq.DONTWAIT)
_send, _get = zmq.backend.Socket.send, zmq.backend.Socket.get
_poll: Any = zmq.zmq_poll  # It takes descriptors too, whatever its annotation says.


@dataclass(eq=False)
class _Link:
    peer: Peer
    dialled: bytes  # The route of the connection that this rank makes.
    delivery: MeshDelivery = field(default_factory=MeshDelivery)
    accepted: bytes | None = None  # The route of the one that the peer made.
    route: bytes | None = None  # The one in use.
    dial_is_up: bool = False
    closed: bool = False  # The peer's process is gone, or said goodbye.
    lost: bool = False

    @property
    def endpoint(self) -> str:
        return _endpoint(self.peer.address, self.peer.port)


class Mesh:
    """Methods need the lock, unless they say otherwise. The callbacks are called with it."""

    on_message: Callable[[int, Message], None]
    on_lost: Callable[[int], None]
    on_tick: Callable[[], None]

    def __init__(self, rank: int, host: str, address: str) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._links: dict[int, _Link] = {}
        self._by_route: dict[bytes, _Link] = {}
        self._route_numbers = itertools.count()
        self._sleepers: list[Bell] = []
        self._spare_bells: list[Bell] = []
        self._touched = False
        self._recently_read = False
        self._closed = False

        self._context = zmq.Context()
        self._context.linger = 0
        self._gate = Gate(self._context)
        self._socket = self._context.socket(zmq.ROUTER)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        public, self._secret = zmq.curve_keypair()
        try:
            port = self._listen(address)
        except zmq.ZMQError as error:
            self._context.destroy()
            raise CollectiveError(
                f"Rank {rank} ({host}) cannot listen on {address}: {error.strerror}. "
                "Choose one of that machine's own addresses."
            ) from None
        self.peer = Peer(rank, host, address, port, public, protocol=MESH_PROTOCOL)
        self._signal = self._socket.getsockopt(zmq.FD)
        self._own_bell = Bell()
        self._thread = threading.Thread(target=self._serve, name="nbdist-mesh", daemon=True)

    def start(self) -> None:
        """Call once, without the lock, after setting the callbacks."""
        self._thread.start()

    def _listen(self, address: str) -> int:
        router = self._socket
        router.router_mandatory = True
        router.sndhwm = router.rcvhwm = 0
        router.reconnect_ivl, router.reconnect_ivl_max = 20, 500
        router.connect_timeout = router.handshake_ivl = 5000
        # No heartbeats: a partition must only stall a connection. Keepalives find, once it has
        # healed, a connection that the other end gave up meanwhile.
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 10, 10
        router.ipv6 = ":" in address
        router.zap_domain = b"nbdist"
        router.curve_secretkey = self._secret
        router.curve_server = True
        router.bind(_endpoint(address, "*"))
        return int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def __enter__(self) -> None:
        if os.getpid() != self._process:  # A fork has the sockets, but none of their threads.
            raise CollectiveError(
                f"A child process of rank {self.peer.rank} ({self.peer.host}) cannot use the "
                "rank's process group. Call torch.distributed in the rank itself, or in a thread."
            )
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            if self._touched:
                self.drain()
        finally:
            self._lock.release()

    def add(self, peer: Peer) -> None:
        """Admit and dial a peer."""
        link = _Link(peer, b"to%d" % next(self._route_numbers))
        self._links[peer.rank] = self._by_route[link.dialled] = link
        # A socket's options are copied at each bind and connect, so it can be server and client.
        router = self._socket
        router.ipv6 = ":" in peer.address
        router.curve_publickey, router.curve_serverkey = self.peer.key, peer.key
        router.connect_routing_id = link.dialled
        router.connect(link.endpoint)
        self._own_bell.ring()  # It may be waiting at the gate already.
        self._touched = True

    def remove(self, rank: int) -> None:
        if link := self._links.pop(rank, None):
            self._by_route = {route: to for route, to in self._by_route.items() if to is not link}
            self._hang_up(link)

    def _hang_up(self, link: _Link) -> None:
        if not link.closed:
            link.closed, link.route, link.delivery = True, None, MeshDelivery()
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(link.endpoint)
            self._touched = True

    def has_dialled(self, rank: int) -> bool:
        return rank in self._links and self._links[rank].dial_is_up

    def is_open(self, rank: int) -> bool:
        return rank in self._links and not self._links[rank].closed

    def lost(self) -> list[int]:
        """Needs no lock."""
        return sorted(rank for rank, link in self._links.copy().items() if link.lost)

    def has_room(self, rank: int) -> bool:
        return rank not in self._links or self._links[rank].delivery.backlog_bytes < WINDOW

    def is_flushed(self, ignored: Container[int]) -> bool:
        return all(
            rank in ignored or not to.delivery.backlog_bytes for rank, to in self._links.items()
        )

    def send(self, rank: int, message: Message) -> None:
        """Never blocks. The message arrives once and in order, unless the peer is gone."""
        link = self._links.get(rank)
        if link and not link.closed:
            self._write(link, link.delivery.numbered(message))

    def _write(self, link: _Link, frame: bytes) -> bool:
        if link.route is None:
            return False
        self._touched = True
        try:
            _send(self._socket, link.route, _MORE)
        except zmq.ZMQError:
            self._lose_route(link, link.route)
            return False
        _send(self._socket, frame)
        return True

    def _lose_route(self, link: _Link, route: bytes) -> None:
        if route == link.dialled:
            link.dial_is_up = False
        else:
            link.accepted = None
        # Greet even if this rank was not using that route: the peer may have been.
        self._use(link, link.dialled if link.dial_is_up else link.accepted, greet=True)

    def _use(self, link: _Link, route: bytes | None, greet: bool) -> None:
        link.route = route
        greeting = [link.delivery.unnumbered(Hello(self.peer.key))] if greet else []
        for frame in [*greeting, *link.delivery.backlog]:
            if not self._write(link, frame):
                break

    def drain(self) -> bool:
        """Handle every message that has arrived, and say whether there was any."""
        router, found = self._socket, False
        while not self._closed and _get(router, _EVENTS) & _POLLIN:  # type: ignore[operator]
            found = True
            self._read(router.recv(), router.recv())
        self._touched = False
        if found:
            self.notify()
        return found

    def _read(self, route: bytes, frame: bytes) -> None:
        number, acknowledged, message = decode_frame(frame)
        if type(message) is Hello:
            self._greeted(route, message.key)
        link = self._by_route.get(route)
        if link is None or link.closed:
            return
        delivery = link.delivery
        if delivery.accept(number, acknowledged, len(frame)) and message is not None:
            self.on_message(link.peer.rank, message)
            if type(message) is Bye:
                self._write(link, delivery.unnumbered())
                link.closed, link.delivery = True, MeshDelivery()
        if delivery.owed > WINDOW // 4:
            self._write(link, delivery.unnumbered())

    def _greeted(self, route: bytes, key: bytes) -> None:
        for link in self._links.values():
            if link.peer.key == key and not link.closed:
                if route not in self._by_route:
                    self._by_route.pop(link.accepted or b"", None)
                    self._by_route[route] = link
                    link.accepted = route
                self._use(link, route, greet=False)

    def pause(self, seconds: float) -> None:
        """Let go of the lock until a message arrives, `notify` is called or the time is up."""
        self._recently_read = True
        if self._touched and self.drain():
            return
        bell = self._spare_bells.pop() if self._spare_bells else Bell()
        self._sleepers.append(bell)
        watched = [(bell.descriptor, _POLLIN), (self._signal, _POLLIN)]
        self._lock.release()
        try:
            _poll(watched, int(seconds * 1000))
        finally:
            self._lock.acquire()
            self._sleepers.remove(bell)
            if bell.was_rung:
                bell.silence()
            self._spare_bells.append(bell)
        self.drain()

    def notify(self) -> None:
        for bell in self._sleepers:
            bell.ring()

    def _serve(self) -> None:
        always: list[tuple[Any, int]] = [
            (source, _POLLIN)
            for source in (self._gate.socket, self._monitor, self._own_bell.descriptor)
        ]
        while not self._closed:
            others_read = self._recently_read or self._sleepers
            self._recently_read = False
            watched = always if others_read else [*always, (self._signal, _POLLIN)]
            ready = _poll(watched, int(1000 * (_BUSY_TICK if others_read else _IDLE_TICK)))
            try:
                with self:
                    if not self._closed:
                        self._attend([source for source, _ in ready])
            except Exception:  # Without this thread nobody would be released.
                traceback.print_exc()

    def _attend(self, ready: list[object]) -> None:
        self._own_bell.silence()
        if self._gate.socket in ready:
            self._gate.take_request()
        if ready:
            # A peer may hear of this rank before this rank hears of it, so nobody is refused.
            self._gate.admit({link.peer.key for link in self._links.values()}.__contains__)
        if self._monitor in ready:
            self._note_event()
        self.drain()
        self.on_tick()
        for link in self._links.values():
            if link.delivery.owed:
                self._write(link, link.delivery.unnumbered())

    def _note_event(self) -> None:
        event = recv_monitor_message(self._monitor)
        for link in self._links.values():
            if link.endpoint.encode() != event["endpoint"] or link.closed:
                continue
            if event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                link.dial_is_up = True
                self._use(link, link.dialled, greet=True)
            elif link.dial_is_up:
                self._lose_route(link, link.dialled)
                threading.Thread(
                    target=self._check_alive, args=(link,), name="nbdist-knock", daemon=True
                ).start()
            self.notify()

    def _check_alive(self, link: _Link) -> None:
        """Only a refusal proves that the process is gone. Silence may be a partition."""
        delay = 0.02
        while not (link.dial_is_up or link.closed or self._closed):
            try:
                socket.create_connection((link.peer.address, link.peer.port), timeout=5).close()
            except ConnectionRefusedError:
                with self:
                    self.drain()  # Its last words may have been a goodbye.
                    if not (link.closed or self._closed):
                        link.lost = True
                        self._hang_up(link)
                        self.on_lost(link.peer.rank)
                return
            except OSError:
                pass
            time.sleep(delay)
            delay = min(2 * delay, 1)

    def close(self) -> None:
        """Call without the lock."""
        with self:
            self._closed = True
            for link in self._links.values():
                link.closed, link.route = True, None
            self._own_bell.ring()
            self.notify()
        self._thread.join()
        with self:
            self._socket.disable_monitor()
            self._context.destroy()
            for bell in [self._own_bell, *self._spare_bells]:
                bell.close()
            self._spare_bells.clear()


def _endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
