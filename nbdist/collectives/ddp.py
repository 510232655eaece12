"""Lets DistributedDataParallel models train on after a fault."""

import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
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
        torch_internals.watch_ddp(patches, self._renewals.__setitem__)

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
            if not name.startswith("_") and torch_internals.is_ddp(value)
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
