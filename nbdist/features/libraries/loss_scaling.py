"""Refusing float16 training in which the ranks do not scale the loss alike.

Accelerate, Lightning and most loops scale it on a card, and never on the CPU. DDP would then
average gradients of which some are 65,536 times too large.
"""

import sys
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.parallel import DistributedDataParallel, distributed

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
    watch, never_compiled = _ScaleWatch(), torch._disable_dynamo
    after_forward, on_scale = (
        never_compiled(partial(it)) for it in (watch.after_forward, watch.on_scale)
    )

    def forward(model: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        output = plain_forward(model, *args, **kwargs)
        # DDP's Python reducer is there to be compiled whole.
        if not (getattr(model, "_use_python_reducer", False) and torch.compiler.is_compiling()):
            after_forward(model, output)
        return output

    def scale(scaler: GradScaler, outputs: Any) -> Any:
        if watch.due:  # So a compiled step without DDP stays in one piece.
            on_scale(scaler)
        return plain_scale(scaler, outputs)

    def stand_in(model: DistributedDataParallel) -> None:
        """Under `join`, for a rank that has run out of batches."""
        if watch.is_first(model):
            _compare(None, model.process_group)
        plain_stand_in(model)

    host.shell.events.register("pre_run_cell", watch.begin_cell)
    plain_forward = host.patches.set(DistributedDataParallel, "forward", forward)
    plain_scale = host.patches.set(GradScaler, "scale", scale)
    plain_stand_in = host.patches.set(
        DistributedDataParallel, "_match_all_reduce_for_bwd_pass", stand_in
    )


class _ScaleWatch:
    """Compares once in each cell, between DDP's forward pass and the backward one that averages.

    Another thread's steps do not follow the cells, so there it is once for each model and scaler.
    """

    def __init__(self) -> None:
        self.due: dict[int, _Due] = {}  # By thread.
        self._in_cell: list[dist.ProcessGroup] = []
        self._in_threads: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()

    def begin_cell(self, _: object) -> None:
        self.due.pop(threading.get_ident(), None)
        self._in_cell.clear()

    def is_first(self, model: DistributedDataParallel, scaler: GradScaler | None = None) -> bool:
        if threading.current_thread() is threading.main_thread():
            seen: Any = self._in_cell
            if is_first := model.process_group not in seen:
                seen.append(model.process_group)
            return is_first
        seen, key = self._in_threads.setdefault(model, WeakSet()), scaler or model
        is_first = key not in seen
        seen.add(key)
        return is_first

    def after_forward(self, model: DistributedDataParallel, output: Any) -> None:
        if not (torch.is_grad_enabled() and model.require_backward_grad_sync):
            self.due.pop(threading.get_ident(), None)
            return
        due = self.due[threading.get_ident()] = _Due(weakref.ref(model))
        # A rank without batches cannot know whether there is a scaler, so all compare in any case.
        if model._join_config.enable and self.is_first(model):
            due.scale, group = 1, model.process_group
            outputs = [it for it in distributed._find_tensors(output) if it.requires_grad]
            register_multi_grad_hook(outputs, lambda _: _compare(due.scale, group), mode="any")

    def on_scale(self, scaler: GradScaler) -> None:
        due = self.due.pop(threading.get_ident(), None)
        if not due or (model := due.model()) is None:
            return
        if due.scale:
            due.scale = scaler.get_scale()
        elif not model._join_config.enable and self.is_first(model, scaler):
            _compare(scaler.get_scale(), model.process_group)


@dataclass
class _Due:
    model: "weakref.ref[DistributedDataParallel]"
    scale: float | None = None  # Under `join`, what the backward pass will compare.


def _scale_of(wrapper: object) -> float:
    """`wrapper` is an Accelerator, or the strategy of a Trainer or a Fabric."""
    owners = (
        wrapper,
        getattr(wrapper, "precision_plugin", None),
        getattr(wrapper, "precision", None),
    )
    scalers = (getattr(owner, "scaler", None) for owner in owners)
    return next((scaler.get_scale() for scaler in scalers if scaler is not None), 1.0)


def _compare(scale: float | None, group: dist.ProcessGroup) -> None:
    answers: list[Any] = [None] * group.size()
    dist.all_gather_object(answers, (dist.get_rank(), scale), group)
    answers = [it for it in answers if it[1] is not None]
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
