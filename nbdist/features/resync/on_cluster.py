"""Asking the ranks to copy variables from one of them to the others."""

from collections.abc import Sequence

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import NbdistError
from nbdist.features.resync.messages import Resync
from nbdist.ranks import parse_ranks


def resync(host: ClusterHost, names: Sequence[str], source: int | None) -> None:
    if source is not None:
        parse_ranks([source], host.membership.size)
    if not names or not all(name.isidentifier() for name in names):
        raise NbdistError(
            "Name the ranks' variables to copy, as in `%dist_resync model optimizer`."
        )
    job = Resync(list(dict.fromkeys(names)), source)
    source = host.run(job).results(job)[0]
    host.screen.say(f"All ranks now have rank {source}'s {', '.join(job.names)}.")
