"""Lets DistributedDataParallel models train on after a fault."""

import functools
import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle, unserializable_hook

from nbdist.collectives import torch_internals
from nbdist.collectives.staging import HostBuffers, Staging

# DDP's forward pass overwrites `require_forward_param_sync` with a bool. Until then this stands in
# for True, which makes all ranks agree on syncing their buffers.
_NO_FORWARD_YET = 2


class Models:
    """The live DDP models of this process."""

    def __init__(self, patches: torch_internals.Patches) -> None:
        self._renewals: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = (
            weakref.WeakKeyDictionary()
        )
        self._alarms: list[RemovableHandle] = []
        watch_ddp(patches, self._renewals.__setitem__)

    def recover(self, namespace: dict[str, Any]) -> dict[str, str]:
        while self._alarms:
            self._alarms.pop().remove()
        for model, renew in list(self._renewals.items()):
            renew(model)
            model.require_forward_param_sync = _NO_FORWARD_YET
            self._warn_of_stale_backward(model)
        return {
            name: checksum(value)
            for name, value in list(namespace.items())
            if not name.startswith("_") and is_ddp(value)
        }

    def _warn_of_stale_backward(self, model: Any) -> None:
        """The reset forgets a forward pass whose backward pass is yet to come, in a later cell."""
        reference = weakref.ref(model)

        @unserializable_hook
        def check(gradient: torch.Tensor) -> None:
            if getattr(reference(), "require_forward_param_sync", None) == _NO_FORWARD_YET:
                warnings.warn(
                    "These gradients are not averaged over the ranks: the DDP model was reset "
                    "after a failed cell, and has had no forward pass since. Run that again first.",
                    stacklevel=1,
                )

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._alarms += [
            parameter.register_hook(check) for parameter in trained[:1] + trained[1:][-1:]
        ]


def checksum(module: torch.nn.Module) -> str:
    """Of the parameters only: buffers, such as batch statistics, rightly differ between ranks."""
    buffers, total = HostBuffers(), 0
    for parameter in module.parameters():
        local = getattr(parameter, "to_local", parameter.detach)()
        staging = Staging(buffers, [local])
        total = zlib.crc32(staging.part(local, read=True, write=False).data, total)
        staging.write_back()
    return f"{total:08x}"


def is_ddp(value: object) -> bool:
    """Also through torch.compile's wrapper. It runs none of an arbitrary object's code."""
    if not issubclass(type(value), torch.nn.Module):
        return False
    inner = vars(value).get("_modules", {}).get("_orig_mod", value)
    return isinstance(inner, DistributedDataParallel)


def watch_ddp(
    patches: torch_internals.Patches, on_reducer: Callable[[Any, Callable[[Any], None]], None]
) -> None:
    """Call `on_reducer(model, renew)` for each DDP model, where `renew(model)` resets it."""
    ddp: Any = DistributedDataParallel
    make_reducer = ddp._ddp_init_helper

    @functools.wraps(make_reducer)
    def make_and_report(model: Any, *args: Any, **kwargs: Any) -> None:
        make_reducer(model, *args, **kwargs)
        on_reducer(model, lambda model: _renew_reducer(model, make_reducer, args, kwargs))

    patches.set(ddp, "_ddp_init_helper", make_and_report)


def _renew_reducer(model: Any, make_reducer: Callable[..., None], args: Any, kwargs: Any) -> None:
    # Resetting the old reducer is not enough: a fault while it was reordering its buckets leaves
    # the ranks with different orders, which would add up unrelated gradients.
    hook_name = model._get_ddp_logging_data().get("comm_hook", "")
    hooks, model._comm_hooks = model._comm_hooks, []
    model.reducer._remove_autograd_hooks()
    make_reducer(model, *args, **kwargs)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    for builtin in dist.BuiltinCommHookType.__members__.values():
        if hook_name == str(builtin):
            model._register_builtin_comm_hook(builtin)
