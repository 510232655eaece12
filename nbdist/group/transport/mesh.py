"""The encrypted connections between the ranks, and the lock that guards the whole group.

One ROUTER socket both listens and dials. Any thread may use it, inside `with mesh:`. A thread that
waits for a message reads the socket itself (`pause`), so a small collective needs no hand-off; the
mesh's own thread reads only when nobody else does. ZeroMQ signals a socket once for any number of
messages, so whoever has touched the socket drains it before letting go of the lock.
"""

import os
import threading
import traceback
from collections.abc import Callable, Container, Iterable
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist.errors import CollectiveError
from nbdist.group.rules.messages import Bye, Message, PeerHello
from nbdist.group.transport.links import Links
from nbdist.group.transport.mesh_delivery import decode_frame
from nbdist.group.transport.reconnector import Reconnector
from nbdist.net.authenticator import Authenticator
from nbdist.net.waker import Waker
from nbdist.protocol.reports import Peer, RelayTicket

WINDOW = 4 << 20  # Large transfers keep at most this many unacknowledged bytes per peer.
_BUSY_TICK = 0.02
_IDLE_TICK = 0.1

# Plain integers: pyzmq's enums cost microseconds each time that they are combined.
_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)
_get = zmq.backend.Socket.get
_poll: Any = zmq.zmq_poll  # It takes descriptors too, whatever its annotation says.


class Mesh:
    """Methods need the lock, unless they say otherwise. The callbacks are called with it."""

    on_message: Callable[[int, Message], None]
    on_lost: Callable[[int], None]
    on_found: Callable[[int], None]  # A rank that was lost is alive after all.
    on_tick: Callable[[], None]

    def __init__(self, rank: int, host: str, address: str) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._sleepers: list[Waker] = []
        self._spare_wakers: list[Waker] = []
        self._recently_read = False
        self._closed = False
        self.is_impatient_for: Callable[[int], bool] = lambda rank: False  # See `Liveness`.

        self._context = zmq.Context()
        self._context.linger = 0
        self._authenticator = Authenticator(self._context)
        self._socket = self._context.socket(zmq.ROUTER)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        try:
            self._links = Links(self._socket, rank, host, address)
        except zmq.ZMQError as error:
            self._context.destroy()
            raise _cannot_listen(rank, host, address, error) from None
        self._reconnector = Reconnector(self._links, self, self.drain)
        self._signal = self._socket.getsockopt(zmq.FD)
        self._own_waker = Waker()
        self._thread = threading.Thread(target=self._serve, name="nbdist-mesh", daemon=True)

    def start(self) -> None:
        """Call once, without the lock, after setting the callbacks."""
        self._reconnector.on_lost, self._links.on_found = self.on_lost, self.on_found
        self._reconnector.is_impatient_for = self.is_impatient_for
        self._thread.start()

    @property
    def peer(self) -> Peer:
        """Needs no lock. Where this rank listens at present."""
        return self._links.own

    @property
    def disturbances(self) -> int:
        """Needs no lock. Grows whenever a connection breaks, stalls or is moved."""
        return self._links.disturbances

    def relay_with(self, get_ticket: Callable[[Peer], RelayTicket | None]) -> None:
        """Needs no lock. `get_ticket` may block, and is called without it."""
        self._reconnector.get_ticket = get_ticket

    def move_to(self, address: str) -> None:
        """Call without the lock. Listen on that address, and tell the peers."""
        with self:
            try:
                self._reconnector.move_to(address)
            except zmq.ZMQError as error:
                raise _cannot_listen(self.peer.rank, self.peer.host, address, error) from None

    def redirect(self, peer: Peer) -> None:
        """Call without the lock. That peer has moved."""
        with self:
            self._links.redirect(peer)

    def __enter__(self) -> None:
        if os.getpid() != self._process:  # A fork has the sockets, but none of their threads.
            raise CollectiveError(
                f"A child process of rank {self.peer.rank} ({self.peer.host}) cannot use the "
                "rank's process group. Call torch.distributed in the rank itself, or in a thread."
            )
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            if self._links.touched:
                self.drain()
        finally:
            self._lock.release()

    def add(self, peer: Peer) -> None:
        """Admit and dial a peer."""
        self._links.add(peer)
        self._own_waker.wake()  # It may be waiting to be admitted already.

    def remove(self, rank: int) -> None:
        self._links.remove(rank)

    def has_dialled(self, rank: int) -> bool:
        """Directly, or through the relay, where only the lower rank of a pair dials."""
        link = self._links.by_rank.get(rank)
        return bool(link and any(dial and dial.is_up for dial in (link.dial, link.tunnel_dial)))

    def are_direct(self, ranks: Iterable[int]) -> bool:
        links = self._links.by_rank
        return all(links[rank].dial.is_up for rank in ranks if rank in links)

    def addresses_of(self, ranks: Iterable[int]) -> set[str]:
        """With this rank's own."""
        links = self._links.by_rank
        return {self.peer.address, *(links[rank].peer.address for rank in ranks if rank in links)}

    def is_open(self, rank: int) -> bool:
        link = self._links.by_rank.get(rank)
        return bool(link and not link.closed and not link.lost)

    def lost(self) -> list[int]:
        """Needs no lock."""
        return sorted(rank for rank, link in self._links.by_rank.copy().items() if link.lost)

    def has_room(self, rank: int) -> bool:
        link = self._links.by_rank.get(rank)
        return link is None or link.delivery.backlog_bytes < WINDOW

    def is_flushed(self, ignored: Container[int]) -> bool:
        return all(
            rank in ignored or not link.delivery.backlog_bytes
            for rank, link in self._links.by_rank.items()
        )

    def send(self, rank: int, message: Message) -> None:
        """Never blocks. The message arrives once and in order, unless the peer is gone."""
        link = self._links.by_rank.get(rank)
        if link and not link.closed:
            self._links.write(link, link.delivery.numbered(message))

    def drain(self) -> bool:
        """Handle every message that has arrived, and say whether there was any."""
        router, found = self._socket, False
        while not self._closed and _get(router, _EVENTS) & _POLLIN:  # type: ignore[operator]
            found = True
            self._read(router.recv(), router.recv())
        self._links.touched = False
        if found:
            self.notify()
        return found

    def _read(self, route: bytes, frame: bytes) -> None:
        number, acknowledged, message = decode_frame(frame)
        links = self._links
        if type(message) is PeerHello:
            links.on_hello(route, message)
        link = links.by_route.get(route)
        if link is None or link.closed:
            return
        link.heard, delivery = True, link.delivery
        if link.lost:
            links.find(link)
        if delivery.accept(number, acknowledged, len(frame)) and message is not None:
            self.on_message(link.peer.rank, message)
            if type(message) is Bye:
                links.acknowledge(link)
                links.let_go(link)
        if delivery.owed > WINDOW // 4:
            links.acknowledge(link)

    def pause(self, seconds: float) -> None:
        """Let go of the lock until a message arrives, `notify` is called or the time is up."""
        self._recently_read = True
        if self._links.touched and self.drain():
            return
        waker = self._spare_wakers.pop() if self._spare_wakers else Waker()
        self._sleepers.append(waker)
        watched = [(waker.descriptor, _POLLIN), (self._signal, _POLLIN)]
        self._lock.release()
        try:
            _poll(watched, int(seconds * 1000))
        finally:
            self._lock.acquire()
            self._sleepers.remove(waker)
            if waker.was_woken:
                waker.reset()
            self._spare_wakers.append(waker)
        self.drain()

    def notify(self) -> None:
        for waker in self._sleepers:
            waker.wake()

    def _serve(self) -> None:
        always: list[tuple[Any, int]] = [
            (source, _POLLIN)
            for source in (self._authenticator.socket, self._monitor, self._own_waker.descriptor)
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
        self._own_waker.reset()
        if self._authenticator.socket in ready:
            self._authenticator.take_request()
        if ready:
            # A peer may hear of this rank before this rank hears of it, so nobody is refused.
            keys = {link.peer.key for link in self._links.by_rank.values()}
            self._authenticator.admit(keys.__contains__)
        if self._monitor in ready:
            event = recv_monitor_message(self._monitor)
            is_up = event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._reconnector.on_event(event["endpoint"].decode(), is_up)
            self.notify()
        self.drain()
        self.on_tick()
        self._reconnector.tick()
        for link in self._links.by_rank.values():
            if link.delivery.owed:
                self._links.acknowledge(link)

    def close(self) -> None:
        """Call without the lock."""
        with self:
            self._closed = True
            for link in self._links.open():
                self._links.let_go(link)
            self._own_waker.wake()
            self.notify()
        self._thread.join()
        with self:
            self._socket.disable_monitor()
            self._context.destroy()
            for waker in [self._own_waker, *self._spare_wakers]:
                waker.close()
            self._spare_wakers.clear()


def _cannot_listen(rank: int, host: str, address: str, error: zmq.ZMQError) -> CollectiveError:
    return CollectiveError(
        f"Rank {rank} ({host}) cannot listen on {address}: {error.strerror}. "
        "Choose one of that machine's own addresses."
    )
