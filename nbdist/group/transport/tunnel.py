"""A rank's end of a connection through the notebook's relay.

It carries one of the mesh's own TCP connections, byte for byte, so the encryption is end to end.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from nbdist.group.rules.liveness import PortState
from nbdist.net.splicing import GO, WAIT, lifeline_ticket, splice
from nbdist.protocol.reports import RelayTicket

_PATIENCE = 8
_PROBE_SECONDS = 4
_PAUSE = 0.2


def probe(address: str, port: int) -> PortState:
    try:
        socket.create_connection((address, port), _PROBE_SECONDS).close()
    except ConnectionRefusedError:
        return PortState.REFUSED
    except OSError:
        return PortState.SILENT
    return PortState.OPEN


class Tunnel:
    """Keeps meeting the other end at the relay, until it is closed."""

    def __init__(
        self, get_ticket: Callable[[], RelayTicket | None], enter_mesh: Callable[[], socket.socket]
    ) -> None:
        self._get_ticket, self._enter_mesh = get_ticket, enter_mesh
        self._relay: tuple[str, int] | None = None
        self._is_waiting = self._is_closed = False
        self._failed_probes = 0
        self._attempt_ended = threading.Event()
        threading.Thread(target=self._serve, name="nbdist-tunnel", daemon=True).start()

    def start_again(self) -> None:
        self._attempt_ended.set()

    def stop_meeting(self) -> None:
        """A connection that is up lasts until either mesh closes it."""
        self._is_closed = True

    def close(self) -> None:
        self._is_closed = True
        self._attempt_ended.set()

    def probe(self) -> PortState:
        """A peer that stays away from the relay is as silent as one behind a firewall."""
        if self._relay and probe(*self._relay) is PortState.OPEN:
            self._failed_probes = 0
            return PortState.SILENT if self._is_waiting else PortState.RELAY_OPEN
        self._failed_probes += 1
        if self._failed_probes == 2:  # The laptop may have a new address.
            self.start_again()
        return PortState.NO_NETWORK

    def _serve(self) -> None:
        while not self._is_closed:
            if ticket := self._get_ticket():
                self._attempt_ended = ended = threading.Event()
                with suppress(OSError):
                    self._attempt(ticket, ended)
                self._is_waiting = False
            time.sleep(_PAUSE)

    def _attempt(self, ticket: RelayTicket, ended: threading.Event) -> None:
        if self._is_closed:
            return
        self._relay = ticket.address, ticket.port
        with socket.create_connection(self._relay, _PATIENCE) as relay:
            relay.sendall(ticket.secret)
            while (answer := relay.recv(1)) == WAIT and not (ended.is_set() or self._is_closed):
                self._is_waiting = True
            self._is_waiting = False
            if answer != GO:
                return
            with socket.create_connection(self._relay, _PATIENCE) as lifeline:
                lifeline.sendall(lifeline_ticket(ticket.secret))
                with self._enter_mesh() as mesh:
                    splice(relay, mesh, ended)
