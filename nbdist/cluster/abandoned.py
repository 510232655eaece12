"""Ending the ranks that a notebook which is gone has left on this cluster's machines."""

from nbdist.cluster import ports, status
from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import NbdistError
from nbdist.protocol.messages import EndOtherRanks

_END_SECONDS = 30


def end_abandoned(host: ClusterHost, port: int) -> str:
    holders = {
        (member := host.membership.member_of(it.rank)).id: member
        for it in status.collect(host)
        if any(other.port == port for other in it.abandoned)
    }
    if not holders:
        raise NbdistError(
            f"No notebook that is gone has ranks at port {port} on this cluster's machines: "
            "%dist_status lists those that do."
        )
    messenger = host.messenger
    asked = {it.ranks[0]: messenger.call_agent(it, EndOtherRanks(port)) for it in holders.values()}
    messenger.gather(asked, _END_SECONDS)
    if port != host.port:
        ports.forget(port)
    names = ", ".join(member.host.name for member in holders.values())
    return f"Ended the abandoned ranks on {names}. This cluster is kept."
