"""Gives a DistributedDataParallel model a fresh reducer. This is where DDP's private parts are.

Resetting the old reducer is not enough: a fault while it was reordering its buckets leaves the
ranks with different orders, which would add up unrelated gradients.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import NbdistError
from nbdist.group.torch_internals import relying_on_torch

PURPOSE = "recover a DDP model"

HookInstaller = Callable[[Any], None]  # Registers a model's communication hook with its reducer.


def trained_parameters(model: Any) -> list[torch.Tensor]:
    """Those that DDP would average, if it wrapped the module as it is."""
    with relying_on_torch(PURPOSE):
        return list(model._build_params_for_reducer()[0])


def silence(model: Any) -> None:
    """Take the reducer out of backward passes."""
    with relying_on_torch(PURPOSE):
        model.require_forward_param_sync = True  # The ranks must agree on syncing their buffers.
        if model.reducer is not None:
            model.reducer._remove_autograd_hooks()


def change_group(model: Any, group: dist.ProcessGroup) -> None:
    """For the next reducer. A communication hook's state is often the group, or names it."""
    with relying_on_torch(PURPOSE):
        old, model.process_group = model.process_group, group
        for position, (hook, state) in enumerate(model._comm_hooks):
            if state is old:
                model._comm_hooks[position] = hook, group
            elif getattr(state, "process_group", None) is old:
                state.process_group = group


def renew(model: Any, frozen: Iterable[torch.Tensor], install_hook: HookInstaller | None) -> None:
    """Cover the trained parameters and `frozen`. All ranks must do so before the same step.

    The old buckets are freed first. If this raises, the model has no reducer until it succeeds.
    """
    if getattr(model, "mixed_precision", None) is not None:
        raise NbdistError("DDP's mixed_precision swaps the weights in mid-step; autocast does not")
    silence(model)
    model.reducer = model.logger = None
    # torch crashes on a parameter that needs no gradient, but lets one be frozen afterwards.
    thawed = [parameter for parameter in frozen if not parameter.requires_grad]
    try:
        for parameter in thawed:
            parameter.requires_grad_(True)
        with relying_on_torch(PURPOSE):
            _build(model)
            if install_hook:
                install_hook(model)
    finally:
        for parameter in thawed:
            parameter.requires_grad_(False)


def _build(model: Any) -> None:
    parameters, sparse = model._build_params_for_reducer()
    if not parameters:
        raise NbdistError("it has no parameter left that needs a gradient")
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    if model._lazy_init_ran and any(hasattr(at, "_in_backward_optimizers") for at in parameters):
        model.reducer._set_optimizer_in_backward()


def latest_python_hook(model: Any) -> HookInstaller:
    # By position: the list also holds hooks that were refused or merely copied, and a hook's state
    # may refer to the model.
    return partial(_install_python_hook, len(model._comm_hooks) - 1)


def _install_python_hook(position: int, model: Any) -> None:
    hook, state = model._comm_hooks[position]
    _restart_power_sgd(state)
    model.logger._set_comm_hook_name(hook.__qualname__)
    dist._register_comm_hook(model.reducer, state, hook)


def builtin_hook(kind: Any) -> HookInstaller:
    return partial(_install_builtin_hook, kind)


def _install_builtin_hook(kind: Any, model: Any) -> None:
    model.logger._set_comm_hook_name(str(kind))
    dist._register_builtin_comm_hook(model.reducer, kind)


def _restart_power_sgd(state: Any) -> None:
    """What it remembers belongs to the old buckets, and its counters must agree on all ranks."""
    power_sgd = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    if power_sgd and isinstance(state, power_sgd.PowerSGDState):
        state.iter = 0
        state.rng.seed(0)
        for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
            memory.clear()
