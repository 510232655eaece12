"""Giving every rank the variables that `%dist_resync` names.

What has state is updated where it stands, so that whatever refers to it stays right. A rank that
lacks it first gets a hollow copy. No name is bound until all has arrived.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import NbdistError
from nbdist.features.resync import creating
from nbdist.features.resync.creating import Inventory
from nbdist.features.resync.messages import Resync
from nbdist.group.models.training_state import broadcast_state
from nbdist.packing.payload import PYTHON
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    host.models.remedy = "Before training on, run %dist_resync with its name and its optimizer's."
    host.serve_job(Resync, lambda job: _resync_variables(host, job))


def _resync_variables(host: RankHost, job: Resync) -> int:
    namespace, me = host.namespace, dist.get_rank()
    if own := [name for name in job.names if name in host.shell.starting_names]:
        raise NbdistError(f"Each rank has its own `{own[0]}`: leave it out.")
    inventories: list[Any] = [None] * dist.get_world_size()
    stateful = frozenset(name for name in job.names if _has_state(namespace.get(name)))
    dist.all_gather_object(inventories, Inventory(frozenset(namespace), stateful, PYTHON))
    source = _choose_source(job, inventories)
    updated = [name for name in job.names if name in inventories[source].stateful]
    lacking = {
        rank: [name for name in job.names if name not in updated or name not in held.stateful]
        for rank, held in enumerate(inventories)
        if rank != source
    }
    created: dict[str, Any] = {}
    for rank, names in lacking.items():
        if names and me == source:
            creating.send(host, names, updated, rank, inventories[rank])
        elif names and me == rank:
            created = creating.receive(host, source)
    for name in job.names:
        update = broadcast_state if name in updated else _broadcast_held_weights
        update(created[name] if name in created else namespace[name], source)
    namespace.update(created)
    if any(lacking.values()) and host.world:
        host.world.recover({})  # A DDP model's copies, old and new, start from the same buckets.
    return source


def _has_state(value: object) -> bool:
    saves = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return isinstance(value, torch.Tensor) or (saves and not isinstance(value, type))


def _broadcast_held_weights(container: object, source: int) -> None:
    """A copied list holds the rank's own weights where it had them, with their old values."""
    if tensors := [tensor for _, tensor in creating.held_tensors(container)]:
        trained = [[at for at, it in enumerate(tensors) if it.requires_grad and it.is_leaf]]
        dist.broadcast_object_list(trained, source)
        for at in trained[0]:
            broadcast_state(tensors[at], source)


def _choose_source(job: Resync, inventories: Sequence[Inventory]) -> int:
    for rank in range(len(inventories)) if job.source is None else [job.source]:
        if inventories[rank].names.issuperset(job.names):
            return rank
    for name in job.names:
        holders = [rank for rank, held in enumerate(inventories) if name in held.names]
        if not holders:
            raise NbdistError(f"There is no `{name}` on any rank: check its spelling.")
        if job.source is not None and job.source not in holders:
            raise NbdistError(
                f"There is no `{name}` on rank {job.source}: use --from {holders[0]}, "
                "or leave --from out."
            )
    raise NbdistError("No one rank has all of these: resync them one at a time.")
