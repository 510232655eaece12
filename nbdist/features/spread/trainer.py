"""Trainer and Accelerate: no DDP, and all layers on the one rank that saves."""

from collections.abc import Callable
from typing import Any

from nbdist.errors import NbdistError
from nbdist.features.spread.pipeline import pipeline_of
from nbdist.features.spread.saving import gathered
from nbdist.patches import Patches

_TRAINER = "transformers.trainer:Trainer"


def install(patches: Patches) -> None:
    patches.wrap("accelerate.accelerator:Accelerator.prepare_model", _prepare_model)
    patches.wrap(f"{_TRAINER}.save_model", _save_model)
    patches.wrap(f"{_TRAINER}._save_optimizer_and_scheduler", _save_optimizer)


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


def _save_model(plain: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (pipeline := pipeline_of(trainer.model)) is None:
        return plain(trainer, *args, **kwargs)
    with gathered(pipeline, trainer.model):
        return plain(trainer, *args, **kwargs)


def _save_optimizer(plain: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (pipeline := pipeline_of(trainer.model)) is None:
        return plain(trainer, *args, **kwargs)
    with gathered(pipeline, optimizer=trainer.optimizer):
        return plain(trainer, *args, **kwargs)
