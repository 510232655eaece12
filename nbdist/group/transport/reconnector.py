"""Keeps the mesh connected: through cuts, new addresses and firewalls, until a peer is gone."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import zmq

from nbdist.errors import NbdistError
from nbdist.group.rules.liveness import PeerState, PortState
from nbdist.group.transport.links import Link, Links
from nbdist.group.transport.tunnel import Tunnel, probe
from nbdist.machine.addresses import LOOPBACK, address_towards, is_ours
from nbdist.protocol.reports import Peer, RelayTicket

_ROUND_SECONDS = 0.5
_CHECKING_ROUNDS = 3  # The socket hears of a closure a little later than its monitor.
_ENTRY_SECONDS = 5


class Reconnector:
    """Methods need the mesh's lock, unless they run on a thread of their own."""

    on_lost: Callable[[int], None]
    is_impatient_for: Callable[[int], bool]
    get_ticket: Callable[[Peer], RelayTicket | None] | None = None  # Without it, nobody relays.

    def __init__(
        self, links: Links, lock: AbstractContextManager[None], drain: Callable[[], object]
    ) -> None:
        self._links, self._lock, self._drain = links, lock, drain
        self._given_address = links.own.address
        self._next_round = 0.0
        self._checks_due = 0

    def on_event(self, endpoint: str, is_up: bool) -> None:
        if self._links.on_event(endpoint, is_up):
            self._next_round = 0.0
        elif not is_up:
            self._checks_due = _CHECKING_ROUNDS

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._next_round:
            return
        self._next_round = now + _ROUND_SECONDS
        self._follow_own_address()
        if self._checks_due:
            self._checks_due -= 1
            self._links.check_accepted()
        for link in self._links.open():
            self._look_after(link, now)

    def _look_after(self, link: Link, now: float) -> None:
        if self._is_troubled(link, now):
            if not link.is_probing and not link.lost:
                link.is_probing = True
                name = "nbdist-probe"
                threading.Thread(target=self._probe, args=(link,), name=name, daemon=True).start()
        elif link.tunnel and link.route and not link.is_relayed:
            self._links.close_tunnel(link)
        if self._is_here(link):
            return
        if link.liveness.wants_ping(now) and not link.delivery.backlog_bytes:
            self._links.ping(link)
        if self.get_ticket and not link.tunnel and link.liveness.wants_relay(now):
            link.tunnel = Tunnel(partial(self.get_ticket, link.peer), partial(self._enter, link))

    def _is_here(self, link: Link) -> bool:
        return link.peer.address == self._links.own.address

    def _is_troubled(self, link: Link, now: float) -> bool:
        link.heard |= self._is_here(link) and link.dial.is_up  # No cut can part them.
        link.update_liveness(now)
        return not link.closed and link.liveness.is_troubled(now)

    def _probe(self, link: Link) -> None:
        """On a thread of its own."""
        pause = 0.05
        while True:
            began, peer, tunnel = time.monotonic(), link.peer, link.tunnel
            found = tunnel.probe() if tunnel and link.is_relayed else probe(peer.address, peer.port)
            if not is_ours(self._links.own.address):
                found = PortState.NO_NETWORK
            with self._lock:
                self._drain()  # Its last words may have been a goodbye.
                now = time.monotonic()
                link.is_probing = self._is_troubled(link, now)
                if link.is_probing and link.peer is peer:
                    impatient = self.is_impatient_for(peer.rank)
                    self._act_on(link.liveness.on_probe(found, began, now, impatient), link)
                if not link.is_probing:
                    return
            time.sleep(pause)
            pause = min(2 * pause, 1)

    def _act_on(self, finding: PeerState | None, link: Link) -> None:
        if finding is PeerState.GONE:  # ZeroMQ goes on dialling, in case that is wrong.
            link.lost, link.is_probing = True, False
            self.on_lost(link.peer.rank)
        elif finding is PeerState.DIAL_AGAIN:
            self._links.dial_again(link)
            if link.tunnel and link.is_relayed:
                link.tunnel.start_again()

    def _enter(self, link: Link) -> socket.socket:
        """On a tunnel's thread: a connection to this rank's mesh. The lower rank's end dials."""
        own = self._links.own
        if own.rank > link.peer.rank:
            return socket.create_connection((own.address, own.port), _ENTRY_SECONDS)
        with socket.create_server((LOOPBACK, 0)) as entrance:
            entrance.settimeout(_ENTRY_SECONDS)
            with self._lock:
                if link.tunnel and not link.closed:
                    self._links.dial_tunnel(link, *entrance.getsockname())
            return entrance.accept()[0]

    def move_to(self, address: str) -> None:
        if address != self._links.own.address:
            self._links.move_to(address)
        self._given_address = address

    def _follow_own_address(self) -> None:
        """Listen on the given address while this machine has it, else on the way to the peers."""
        address = self._given_address
        if address == self._links.own.address == LOOPBACK:
            return
        with contextlib.suppress(NbdistError, zmq.ZMQError):  # There is no network just now.
            if not is_ours(address):
                others = (it.peer.address for it in self._links.open() if not self._is_here(it))
                address = address_towards(next(others, address))
            if address != self._links.own.address:
                self._links.move_to(address)
