"""Gives the hook to each DDP model that has none of its own at its first training step."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import NbdistError
from nbdist.features.compress.hook import Leftovers, four_bit_hook
from nbdist.group.torch_internals import relying_on_torch
from nbdist.rank.rank_host import RankHost

_PURPOSE = "compress a DDP model's gradients"
_HAS_A_HOOK = "can only be called once"  # A reducer has no other way to tell.


def install(host: RankHost) -> None:
    # By reducer, since a model gets a fresh one after a fault: whether it has this hook.
    is_hooked: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def offer_hook(model: Any) -> None:
        reducer = getattr(model, "reducer", None)
        if reducer is None or reducer in is_hooked:
            return
        state = Leftovers(model.process_group, lambda: "compress" in host.switches)
        try:
            with relying_on_torch(_PURPOSE):
                dist._register_comm_hook(reducer, state, four_bit_hook)
            is_hooked[reducer] = True
        except RuntimeError as error:
            if _HAS_A_HOOK not in str(error):
                raise
            is_hooked[reducer] = False

    def pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = plain_pre_forward(model, *args, **kwargs)  # This may renew the reducer.
        if (
            not torch.compiler.is_compiling()
            and "compress" in host.switches
            and torch.is_grad_enabled()
        ):
            offer_hook(model)
        return inputs

    def register_comm_hook(model: Any, state: object, hook: Any) -> None:
        if model.reducer is not None and is_hooked.get(model.reducer):
            raise NbdistError(
                "This model has trained with the hook of --compress, and DDP takes only one. "
                "Wrap `model.module` again, and register yours before the first step."
            )
        plain_register(model, state, hook)

    plain_pre_forward = host.patches.set(DistributedDataParallel, "_pre_forward", pre_forward)
    plain_register = host.patches.set(
        DistributedDataParallel, "register_comm_hook", register_comm_hook
    )
