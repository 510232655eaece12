"""Tells a peer that is gone from one behind a cut, and says when to dial it afresh. Pure.

Silence proves nothing, however long. An ended process has its connections closed for it, so a peer
is gone only if a connection closed and the peer cannot be reached afterwards. Windows' firewall
hides a closed port, so a refusal may never come; and Windows also closes connections that a cut has
stalled. But that takes it many seconds, in which nothing is heard: a connection that closes soon
after a sign of life was closed by the far end.

An impatient cell also takes a peer for gone whose whole machine has not answered for a while.
"""

import enum

_PING_AFTER = 3
_TROUBLED_AFTER = 6
_RECENT = 8
_FIRST_DIAL = 3  # How long a new peer gets, before the relay is tried too.
_GONE_IF_REFUSED_FOR = 0.5
_GONE_IF_SILENT_FOR = 10
PATIENCE = 30
# A new connection loses the frame that was on its way, which on a slow link is seconds of work.
_CUT_IF_FAILING_FOR = 6
_STALE_AFTER = 30


class PortState(enum.Enum):
    """What became of a plain connection to the peer's port."""

    OPEN = enum.auto()
    REFUSED = enum.auto()
    SILENT = enum.auto()
    RELAY_OPEN = enum.auto()  # The relay answered, which says nothing of the peer.
    NO_NETWORK = enum.auto()  # The fault is on this side.


class PeerState(enum.Enum):
    GONE = enum.auto()
    DIAL_AGAIN = enum.auto()  # After a cut, TCP may wait minutes before it tries again.


class Liveness:
    def __init__(self, now: float) -> None:
        self._heard = self._dialled = now
        self._reached = now - _RECENT + _FIRST_DIAL
        self._has_closed = self._closed_by_peer = False
        self._failing_since: float | None = None
        self._streak: tuple[PortState, float] | None = None  # The latest outcome, and since when.

    def on_heard(self, now: float) -> None:
        self._heard = self._reached = self._dialled = now
        self._failing_since = self._streak = None

    def on_closure(self, now: float) -> None:
        self._has_closed = True
        self._closed_by_peer |= now - self._reached < _RECENT

    def on_proof_of_life(self) -> None:
        """It has answered something that was sent after the latest closure."""
        self._has_closed = self._closed_by_peer = False

    def on_new_address(self) -> None:
        """At either end. That explains whatever has closed."""
        self._has_closed = self._closed_by_peer = False
        self._failing_since = self._streak = None

    def wants_ping(self, now: float) -> bool:
        return now - self._heard > _PING_AFTER

    def wants_relay(self, now: float) -> bool:
        return now - self._reached > _RECENT

    def is_troubled(self, now: float) -> bool:
        return self._has_closed or now - self._heard > _TROUBLED_AFTER

    def on_probe(
        self, probe: PortState, began: float, now: float, impatient: bool = False
    ) -> PeerState | None:
        if impatient and probe is not PortState.OPEN and now - self._reached >= PATIENCE:
            return PeerState.GONE
        began = max(began, self._heard)
        if not self._streak or self._streak[0] is not probe:
            self._streak = probe, began
        if probe in (PortState.OPEN, PortState.RELAY_OPEN):
            return self._on_open(probe, now)
        if self._failing_since is None:
            self._failing_since = began
        lasted = now - self._streak[1]
        if probe is PortState.NO_NETWORK:
            self._closed_by_peer = False
        elif probe is PortState.REFUSED:
            return PeerState.GONE if self._has_closed and lasted >= _GONE_IF_REFUSED_FOR else None
        return PeerState.GONE if self._closed_by_peer and lasted >= _GONE_IF_SILENT_FOR else None

    def _on_open(self, probe: PortState, now: float) -> PeerState | None:
        if probe is PortState.OPEN:
            self._reached = now
        failing_since, self._failing_since = self._failing_since, None
        was_cut = failing_since is not None and now - failing_since >= _CUT_IF_FAILING_FOR
        if not was_cut and now - self._dialled < _STALE_AFTER:
            return None
        self._dialled = now
        return PeerState.DIAL_AGAIN
