"""Where Lightning needs help on a rank: its arguments, its checkpoints' folder, and Stop."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from IPython.core import interactiveshell

from nbdist.errors import NbdistError
from nbdist.patches import Patches
from nbdist.patches.table import FABRIC, LIGHTNING, STRATEGY_REFUSALS


def install(patches: Patches) -> None:
    for package in LIGHTNING:
        patches.wrap(f"{package}.trainer.trainer:Trainer.__init__", _check_layout)
        patches.wrap(f"{package}.callbacks.model_checkpoint:ModelCheckpoint.setup", _agree_on_dir)
    for package in FABRIC:
        patches.wrap(f"{package}.fabric:Fabric.__init__", _check_layout)

    def warn(message: object, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
        # Lightning answers Stop with sys.exit. IPython's advice for that fits no rank.
        if not str(message).startswith("To exit:"):
            plain_warn(message, *args, stacklevel=stacklevel + 1, **kwargs)

    plain_warn = patches.set(interactiveshell, "warn", warn)


def remedy() -> str:
    """How to make Lightning join the ranks of this cell."""
    devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
    advice = f'pass strategy="ddp", devices={devices}, num_nodes={nodes}'
    if devices * nodes != int(os.environ["WORLD_SIZE"]):
        advice = 'start equally many ranks on each machine, and pass strategy="ddp"'
    if torch.backends.mps.is_available():
        advice += ', accelerator="cpu" (or accelerator=device.type, if other ranks have cards)'
    return advice


def _check_layout(init: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    try:
        init(trainer, *args, **kwargs)
    except ValueError as error:
        if not any(refusal in str(error) for refusal in STRATEGY_REFUSALS):
            raise
    else:
        if _fits_the_ranks(trainer.strategy):
            return
    raise NbdistError(f"This {type(trainer).__name__} does not fit the running ranks: {remedy()}.")


def _fits_the_ranks(strategy: Any) -> bool:
    environment = getattr(strategy, "cluster_environment", None)
    if type(environment).__name__ != "TorchElasticEnvironment":  # One device, or the user's own.
        return True
    devices = len(strategy.parallel_devices)
    start_method = getattr(strategy, "_start_method", "popen")
    # A forked child cannot use the rank's group, and spawned ones would all have its number.
    if start_method == "fork" or (start_method != "popen" and devices > 1):
        return False
    return devices * getattr(strategy, "num_nodes", 1) == int(os.environ["WORLD_SIZE"])


def _agree_on_dir(
    setup: Callable[..., None], callback: Any, /, trainer: Any, *args: Any, **kwargs: Any
) -> None:
    """Lightning gives all ranks rank 0's absolute path. A relative one is right on every PC."""
    own = os.path.abspath(callback.dirpath or trainer.default_root_dir)
    setup(callback, trainer, *args, **kwargs)
    if trainer.world_size > 1 and dist.is_initialized():
        views: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(views, (own, _from_working_folder(str(callback.dirpath))))
        if any(theirs != own for theirs, _ in views):
            callback.dirpath = views[0][1]


def _from_working_folder(path: str) -> str:
    """Unchanged if it lies outside, or is a URL."""
    if os.path.isabs(path):
        target, here = Path(path).resolve(), Path.cwd().resolve()
        if target.is_relative_to(here):
            return target.relative_to(here).as_posix()
    return path
