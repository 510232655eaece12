"""Handing over the group's journal, and running the explorer's operations."""

import torch
import torch.distributed as dist

from nbdist.features.journal.messages import GetJournal, RunApart
from nbdist.protocol.reports import Journal
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    latest = 0

    def note_cell(_: object) -> None:
        nonlocal latest
        latest = host.cell.id if host.cell else latest

    def journal(request: GetJournal) -> Journal | None:
        return host.world.journal() if host.world and latest == request.cell else None

    def run_apart(job: RunApart) -> None:
        place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        exec(job.source, {"torch": torch, "dist": dist, "device": host.device, **place})

    host.shell.events.register("pre_run_cell", note_cell)
    host.serve(GetJournal, journal)
    host.serve_job(RunApart, run_apart)
