"""Clipping and a GradScaler, which must see the gradients of all ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_
from torch.nn.utils import get_total_norm as local_norm

from nbdist.features.spread.pipeline import owners_of, pipelines
from nbdist.patches import Patches


def install(patches: Patches) -> None:
    for module in ("torch.nn.utils", "torch.nn.utils.clip_grad"):
        patches.wrap(f"{module}:clip_grad_norm_", _clip)
    patches.wrap("torch.nn.utils:get_total_norm", _get_total_norm)
    patches.wrap("accelerate.accelerator:Accelerator.clip_grad_norm_", _clip_in_accelerate)
    patches.wrap("torch.amp.grad_scaler:GradScaler.scale", _scale)
    patches.wrap("torch.amp.grad_scaler:GradScaler._unscale_grads_", _unscale)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _total_norm(
    gradients: list[tuple[Tensor, Tensor | None]], norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor | None:
    """For pairs of a weight and its gradient. None if no spread model has those weights."""
    pipeline, owners = owners_of(weight for weight, _ in gradients)
    if pipeline is None:
        return None
    counted = [
        gradient
        for weight, gradient in gradients
        if gradient is not None and owners.get(id(weight), pipeline.first) == pipeline.rank
    ]
    own = local_norm(counted, norm_type)
    with pipeline.call("clip_grad_norm_") as call:
        norms = call.connection.all_gather("norm", [own.item()] if counted else [])
    parts = [torch.tensor(norm, device="cpu") for theirs in norms.values() for norm in theirs]
    return local_norm(parts, norm_type, *args, **kwargs).to(own.device)


def _clip(
    plain: Callable[..., Tensor], parameters: Any, max_norm: float, *args: Any, **kwargs: Any
) -> Tensor:
    if pipelines:
        parameters = _listed(parameters)
        norm = _total_norm([(it, it.grad) for it in parameters], *args, **kwargs)
        if norm is not None:
            clip_grads_with_norm_(parameters, max_norm, norm)
            return norm
    return plain(parameters, max_norm, *args, **kwargs)


def _get_total_norm(
    plain: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any
) -> Tensor:
    if pipelines:
        tensors = _listed(tensors)
        weights = {id(it.grad): it for each in pipelines for it in each.layers.parameters()}
        norm = _total_norm([(weights.get(id(it), it), it) for it in tensors], *args, **kwargs)
        if norm is not None:
            return norm
    return plain(tensors, *args, **kwargs)


def _clip_in_accelerate(
    plain: Callable[..., Any], accelerator: Any, parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    """Its own way would leave out a rank that has no gradient."""
    if pipelines and owners_of(parameters := _listed(parameters))[0]:
        accelerator.unscale_gradients()
        return torch.nn.utils.clip_grad_norm_(parameters, *args, **kwargs)
    return plain(accelerator, parameters, *args, **kwargs)


def _scale(plain: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    for pipeline in pipelines:
        pipeline.loss_scale = scaler.get_scale()
    return plain(scaler, outputs)


def _unscale(
    plain: Callable[..., Any], scaler: Any, optimizer: Any, scale: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """All ranks skip a step that overflowed on any."""
    overflows = plain(scaler, optimizer, scale, *args, **kwargs)
    pipeline, _ = owners_of(it for group in optimizer.param_groups for it in group["params"])
    if pipeline is None:
        return overflows
    with pipeline.call("GradScaler.step") as call:
        found = call.connection.all_gather("overflow", any(map(bool, overflows.values())))
    return {scale.device: torch.full((), float(any(found.values())), device=scale.device)}
