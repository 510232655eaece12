"""A rank's side of the pictures: its journal, its logged numbers and the benchmark."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from nbdist.features.bench import on_rank as bench
from nbdist.features.metrics.on_rank import Logbook
from nbdist.protocol.insight import GetJournal
from nbdist.protocol.reports import Journal
from nbdist.rank.rank_host import Parts

_parts: Parts  # For the functions that the notebook's own cells call.


def install(parts: Parts) -> None:
    global _parts
    _parts = parts
    parts.link.board.serve(GetJournal, _journal)
    logbook = Logbook(parts.link, parts.origins.current)
    logbook.open()
    # This comes before the cell's end is reported, so the saved picture is complete.
    parts.kernel.shell.events.register("post_execute", logbook.flush)


def _journal(request: GetJournal) -> Journal | None:
    world = _parts.seating.formed_world()
    return world.journal() if world and _parts.origins.current() == request.cell else None


def run_bench(devices: Sequence[str], pairs: Sequence[tuple[int, int]]) -> None:
    _parts.link.send(bench.measure(pairs, torch.device(devices[dist.get_rank()])))


def run_apart(devices: Sequence[str], source: str) -> None:
    """Run a cell's code with a rank's usual names, and none of the user's variables."""
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device(devices[rank])
    exec(source, {"torch": torch, "dist": dist, "rank": rank, "world_size": size, "device": device})
