"""Refusing float16 training in which the ranks do not scale the loss alike.

Accelerate, Lightning and most loops scale it on a card, and never on the CPU. DDP would then
average gradients of which some are 65,536 times too large.
"""

import sys
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import NbdistError
from nbdist.rank.rank_host import RankHost
from nbdist.ranks import name_ranks

_LIBRARIES = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def install(host: RankHost) -> None:
    def init(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        plain_init(model, *args, **kwargs)
        caller = sys._getframe(1)
        if str(caller.f_globals.get("__name__")).startswith(_LIBRARIES):
            _compare(_scale_of(caller.f_locals.get("self")), model.process_group)

    plain_init = host.patches.set(DistributedDataParallel, "__init__", init)
    _watch_scalers(host)


def _watch_scalers(host: RankHost) -> None:
    """Compares once in each cell, between DDP's forward pass and the backward one that averages."""
    due: list[dist.ProcessGroup] = []
    compared: list[dist.ProcessGroup] = []

    def begin_cell(_: object) -> None:
        due.clear()
        compared.clear()

    def forward(model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and model.process_group not in compared:
            due[:] = [model.process_group] if _all_ranks_reach_backward(model) else []
        return plain_forward(model, *args, **kwargs)

    def scale(scaler: GradScaler, outputs: Any) -> Any:
        if not torch.compiler.is_compiling() and due:
            compared.append(due.pop())
            _compare(scaler.get_scale(), compared[-1])
        return plain_scale(scaler, outputs)

    host.shell.events.register("pre_run_cell", begin_cell)
    plain_forward = host.patches.set(DistributedDataParallel, "forward", forward)
    plain_scale = host.patches.set(GradScaler, "scale", scale)


def _all_ranks_reach_backward(model: DistributedDataParallel) -> bool:
    """Under `join` a rank may have no batch, and another thread's steps do not follow the cells."""
    return (
        torch.is_grad_enabled()
        and model.require_backward_grad_sync
        and not model._join_config.enable
        and threading.current_thread() is threading.main_thread()
    )


def _scale_of(wrapper: object) -> float:
    """`wrapper` is an Accelerator, or the strategy of a Trainer or a Fabric."""
    owners = (
        wrapper,
        getattr(wrapper, "precision_plugin", None),
        getattr(wrapper, "precision", None),
    )
    scalers = (getattr(owner, "scaler", None) for owner in owners)
    return next((scaler.get_scale() for scaler in scalers if scaler is not None), 1.0)


def _compare(scale: float, group: dist.ProcessGroup) -> None:
    answers: list[Any] = [None] * group.size()
    dist.all_gather_object(answers, (dist.get_rank(), scale), group)
    unscaled = [rank for rank, theirs in answers if theirs == 1]
    if 0 < len(unscaled) < len(answers):
        raise NbdistError(
            f"The loss is scaled for float16 on some ranks but not on {name_ranks(unscaled)}, "
            "so their gradients cannot be averaged. Use bfloat16 or full precision on all ranks."
        )
    if len({theirs for _, theirs in answers}) > 1:
        scales = ", ".join(f"{theirs:g} on rank {rank}" for rank, theirs in answers)
        raise NbdistError(
            f"The ranks scale the loss differently ({scales}), so their gradients cannot be "
            "averaged. Make a new GradScaler on all ranks, or load the same state into each."
        )
