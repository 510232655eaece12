"""Refusing float16 training in which only some ranks scale the loss.

Accelerate and Lightning scale it on a card, and never on the CPU. DDP would then average gradients
of which some are 65,536 times too large.
"""

import functools
import sys
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import NbdistError
from nbdist.patches import Patches
from nbdist.ranks import name_ranks

_LIBRARIES = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def install(patches: Patches) -> None:
    @functools.wraps(DistributedDataParallel.__init__)
    def init(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        plain_init(model, *args, **kwargs)
        caller = sys._getframe(1)
        if str(caller.f_globals.get("__name__")).startswith(_LIBRARIES):
            _compare(_scales(caller.f_locals.get("self")), model.process_group)

    plain_init = patches.set(DistributedDataParallel, "__init__", init)


def _scales(wrapper: object) -> bool:
    """`wrapper` is an Accelerator, or the strategy of a Trainer or a Fabric."""
    owners = (
        wrapper,
        getattr(wrapper, "precision_plugin", None),
        getattr(wrapper, "precision", None),
    )
    scalers = (getattr(owner, "scaler", None) for owner in owners)
    return any(scaler is not None and scaler.is_enabled() for scaler in scalers)


def _compare(scales: bool, group: dist.ProcessGroup) -> None:
    answers: list[Any] = [None] * group.size()
    dist.all_gather_object(answers, (dist.get_rank(), scales), group)
    unscaled = [rank for rank, theirs in answers if not theirs]
    if 0 < len(unscaled) < len(answers):
        raise NbdistError(
            f"The loss is scaled for float16 on some ranks but not on {name_ranks(unscaled)}, "
            "so their gradients cannot be averaged. The CPU never scales it: "
            "use bfloat16 or full precision on all ranks."
        )
