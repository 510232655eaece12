"""Handing over the group's timeline, and running the explorer's operations."""

import torch
import torch.distributed as dist

from nbdist.features.timeline.messages import GetTimeline, RunApart
from nbdist.protocol.reports import Timeline
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    latest = 0

    def note_cell(_: object) -> None:
        nonlocal latest
        latest = host.cell.id if host.cell else latest

    def timeline(request: GetTimeline) -> Timeline | None:
        return host.world.timeline() if host.world and latest == request.cell else None

    def run_apart(job: RunApart) -> None:
        place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        exec(job.source, {"torch": torch, "dist": dist, "device": host.device, **place})

    host.shell.events.register("pre_run_cell", note_cell)
    host.serve(GetTimeline, timeline)
    host.serve_job(RunApart, run_apart)
