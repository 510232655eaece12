"""Copies a model's, an optimizer's or a tensor's state from one rank to the others."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import CollectiveMismatch


def has_state(obj: object) -> bool:
    saves = hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
    return isinstance(obj, torch.Tensor) or (saves and not isinstance(obj, type))


def resync(obj: Any, source: int) -> None:
    """Call on all ranks, with something that `has_state`."""
    if isinstance(obj, torch.Tensor):
        dist.broadcast(obj.detach(), source)
    elif isinstance(obj, torch.nn.Module):
        _resync_module(obj, source)
    else:
        # An optimizer may have no state yet, so the source describes its own.
        _resync_state(obj, source)


def held_tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Weights that belong to no module: a tensor itself, or those in a plain list or dict."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield "", value
    elif kind in (list, tuple, dict):
        for key, item in value.items() if kind is dict else enumerate(value):
            if issubclass(type(item), torch.Tensor):
                yield f"[{key!r}]", item


def resync_held_weights(container: object, source: int) -> None:
    """A copied list holds the rank's own weights where it had them, with their old values."""
    if tensors := [tensor for _, tensor in held_tensors(container)]:
        trained = [[at for at, it in enumerate(tensors) if it.requires_grad and it.is_leaf]]
        dist.broadcast_object_list(trained, source)
        for at in trained[0]:
            resync(tensors[at], source)


def quantization_of(layer: torch.nn.Module) -> tuple[list[torch.Tensor], list[object]]:
    """A layer's scales and settings, which bitsandbytes keeps in no parameter or buffer."""
    found: list[Any] = []
    settings: list[object] = []
    for weight in layer.parameters(recurse=False):
        state = getattr(weight, "quant_state", None)
        while state is not None:  # 4 bits. The scales may be quantized in their turn.
            found += state.absmax, state.code, state.offset
            is_repacked = getattr(state, "packing_format_for_cpu", False)
            settings += state.quant_type, state.blocksize, state.dtype, is_repacked
            state = state.state2 if state.nested else None
        if hasattr(weight, "SCB"):  # 8 bits. The first step moves the scales to the layer.
            found += weight.SCB, getattr(getattr(layer, "state", None), "SCB", None)
    scales = {id(it): it for it in found if isinstance(it, torch.Tensor)}
    return list(scales.values()), settings


def _resync_module(module: torch.nn.Module, source: int) -> None:
    tensors, settings = [*module.parameters(), *module.buffers()], []
    if any(hasattr(tensor, "to_local") for tensor in tensors):
        raise TypeError("Cannot resync a sharded model: its ranks hold different weights.")
    for scales, layer_settings in map(quantization_of, module.modules()):
        tensors += scales
        settings += layer_settings
    # Compare first, so that a different model is not left half overwritten.
    layouts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(layouts, ([(tuple(at.shape), at.dtype) for at in tensors], settings))
    if odd := [rank for rank, layout in enumerate(layouts) if layout != layouts[source]]:
        raise CollectiveMismatch(
            f"The model on rank {odd[0]} has other parameters than the one on rank {source}, so "
            "nothing was copied. Build the same model on every rank."
        )
    for tensor in tensors:
        dist.broadcast(tensor.detach(), source)


class _Slot:
    """Stands for a tensor in a state dict, so that only small things are pickled."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype


def _resync_state(obj: Any, source: int) -> None:
    is_source = dist.get_rank() == source
    state = obj.state_dict() if is_source else None
    outline = [_map_leaves(state, torch.Tensor, _Slot)]
    dist.broadcast_object_list(outline, source)
    if not is_source:
        state = _map_leaves(
            outline[0], _Slot, lambda slot: torch.empty(slot.shape, dtype=slot.dtype, device="cpu")
        )
    _map_leaves(state, torch.Tensor, lambda tensor: dist.broadcast(tensor.detach(), source))
    if not is_source:
        obj.load_state_dict(state)  # An optimizer moves its state to its parameters' device.


def _map_leaves(value: Any, leaf: type, change: Any) -> Any:
    if isinstance(value, leaf):
        return change(value)
    if type(value) is dict:
        return {key: _map_leaves(item, leaf, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, leaf, change) for item in value)
    return value
