"""Opens the relay when a rank first asks for it, and says so once two ranks depend on it."""

import threading

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.features.relay.messages import GetTicket, Lost, Moved
from nbdist.features.relay.server import RelayServer
from nbdist.machine.firewall import firewall_advice
from nbdist.net.dispatcher import Caller
from nbdist.protocol.reports import Peer, RelayTicket

# After a cut heals, the relay can connect before the direct way does, whose dial may take 5 s.
_LASTING_SECONDS = 10


def install(host: ClusterHost) -> None:
    relay = _Relay(host)
    host.on(GetTicket, relay.give_ticket)
    host.on(Moved, lambda moved, _: host.messenger.send(host.membership.in_group, moved))
    host.on(Lost, relay.note_lost)


class _Relay:
    def __init__(self, host: ClusterHost) -> None:
        self._host = host
        self._server: RelayServer | None = None
        self._said: set[str] = set()

    def give_ticket(self, request: GetTicket, caller: Caller) -> None:
        host = self._host
        if self._server is None:
            self._server = RelayServer(host.settings.address or "0.0.0.0", self._on_joined)
            host.on_close(self._server.close)
        member = host.membership.member_of(caller.rank)
        # In a cluster that began on this machine alone, the local agent has dialled loopback.
        address = (member.local and host.settings.address) or member.host.dialled
        secret = self._server.issue(request.own, request.other)
        caller.reply(RelayTicket(address, self._server.port, secret))

    def _on_joined(self, one: Peer, other: Peer, parted: threading.Event) -> None:
        # Ranks that are meeting for the first time have no direct way that could come back.
        have_met = self._host.membership.in_group >= {one.rank, other.rank}
        delay = _LASTING_SECONDS if have_met else 0
        self._host.later(delay, lambda: None if parted.is_set() else self._announce(one, other))

    def _announce(self, one: Peer, other: Peer) -> None:
        known = self._host.membership.hosts
        hosts = [known[rank] for rank in sorted((one.rank, other.rank)) if rank in known]
        lines = [
            f"{' and '.join(it.name for it in hosts)} cannot reach each other, so their traffic "
            "goes through this notebook, still encrypted: it is slower, and this machine must "
            "stay awake. If a firewall is the cause, its rule makes the way direct.",
            *(f"On {it.name}: {firewall_advice(it.system, it.python)}" for it in hosts),
        ]
        if lines[0] not in self._said:
            self._host.notices.append("\n".join(it for it in lines if it not in self._said))
            self._said.update(lines)

    def note_lost(self, lost: Lost, caller: Caller) -> None:
        """The witness may have finished the cell, or never have been in it."""
        for run in filter(None, map(self._host.run_on, range(self._host.membership.size))):
            run.execution.on_lost(caller.rank, lost.ranks)
