"""Trainer and Accelerate: no DDP, and all layers on the one rank that saves."""

import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.serialization import config as serialization_config

from nbdist.errors import NbdistError
from nbdist.features.spread.pipeline import pipeline_of
from nbdist.features.spread.saving import gathered
from nbdist.patches import Patches

_TRAINER = "transformers.trainer:Trainer"


def install(patches: Patches) -> None:
    patches.wrap("accelerate.accelerator:Accelerator.prepare_model", _prepare_model)
    patches.wrap(f"{_TRAINER}.save_model", _save_model)
    patches.wrap(f"{_TRAINER}._save_optimizer_and_scheduler", _save_optimizer)
    patches.wrap(f"{_TRAINER}._load_optimizer_and_scheduler", _load_optimizer)


def _prepare_model(
    plain: Callable[..., Any],
    accelerator: Any,
    model: Any,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    """Its evaluation mode is the same, but for DDP, which it would add even in a world of one."""
    is_spread = pipeline_of(model) is not None
    if is_spread and accelerator.num_processes > 1:
        raise NbdistError(
            "Each rank would get its own batches, but a spread model needs the same on all. Make "
            "the Trainer and its arguments, or the Accelerator, under `%%distributed --together`."
        )
    return plain(accelerator, model, device_placement, evaluation_mode or is_spread)


def _save_model(
    plain: Callable[..., Any], trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if (pipeline := pipeline_of(trainer.model)) is None:
        return plain(trainer, output_dir, *args, **kwargs)
    with gathered(pipeline, Path(output_dir or trainer.args.output_dir), trainer.model):
        assert pipeline.current
        pipeline.current.is_checkpoint = bool(output_dir and kwargs.get("_internal_call"))
        return plain(trainer, output_dir, *args, **kwargs)


def _save_optimizer(plain: Callable[..., Any], trainer: Any, output_dir: str) -> Any:
    if (pipeline := pipeline_of(trainer.model)) is None:
        return plain(trainer, output_dir)
    with gathered(pipeline, Path(output_dir), optimizer=trainer.optimizer):
        return plain(trainer, output_dir)


def _load_optimizer(plain: Callable[..., Any], trainer: Any, checkpoint: str | None) -> None:
    """The file has all ranks' state. It is mapped, so that each reads only its own part."""
    if checkpoint is None or pipeline_of(trainer.model) is None:
        return plain(trainer, checkpoint)
    mapped: dict[str, Any] = {"load.mmap": True}
    if sys.platform == "linux" and os.access(Path(checkpoint, "optimizer.pt"), os.W_OK):
        mapped["load.mmap_flags"] = mmap.MAP_SHARED  # A private mapping must fit the memory.
    with serialization_config.patch(mapped):  # type: ignore[attr-defined]
        plain(trainer, checkpoint)
    for state in trainer.optimizer.state.values():  # A step must not write into the checkpoint.
        state.update(tree_map_only(Tensor, lambda it: it.clone() if it.is_cpu else it, state))
