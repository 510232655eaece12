"""Lets a rank's mesh ask the notebook for the relay, and tell it what it has seen."""

from functools import partial

from nbdist.errors import NbdistError
from nbdist.features.relay.messages import GetTicket, Lost, Moved
from nbdist.group.transport.mesh import Mesh
from nbdist.group.world import World
from nbdist.protocol.reports import Peer, RelayTicket
from nbdist.rank.rank_host import RankHost

_REPORT_SECONDS = 0.5


def install(host: RankHost) -> None:
    reporter = _Reporter(host)
    host.on_new_world(reporter.attend)
    host.serve(Moved, reporter.redirect)
    host.every(_REPORT_SECONDS, reporter.report)


class _Reporter:
    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._mesh: Mesh | None = None
        self._reported_peer: Peer | None = None
        self._reported_lost: list[int] = []

    def attend(self, world: World) -> None:
        self._mesh = world.mesh
        world.mesh.relay_with(partial(self._get_ticket, world.mesh))

    def _get_ticket(self, mesh: Mesh, other: Peer) -> RelayTicket | None:
        try:
            return self._host.call(GetTicket(mesh.peer, other)).result()
        except NbdistError:  # The notebook restarted.
            return None

    def redirect(self, moved: Moved) -> None:
        if self._mesh:
            self._mesh.redirect(moved.peer)

    def report(self) -> None:
        if not (mesh := self._mesh):
            return
        if (peer := mesh.peer).moves and peer != self._reported_peer:
            self._reported_peer = peer
            self._host.send(Moved(peer))
        if (lost := mesh.lost()) != self._reported_lost:
            self._reported_lost = lost
            self._host.send(Lost(lost))
