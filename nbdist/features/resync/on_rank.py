"""Finding the variables that `%dist_resync` names."""

from nbdist.errors import NbdistError
from nbdist.features.resync.copying_state import resync
from nbdist.features.resync.messages import Resync
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    def resync_variables(job: Resync) -> None:
        if missing := [name for name in job.names if name not in host.namespace]:
            raise NbdistError(
                f"There is no `{missing[0]}` here: create it on every rank, then resync."
            )
        for name in job.names:
            resync(host.namespace[name], job.source)

    host.serve_job(Resync, resync_variables)
