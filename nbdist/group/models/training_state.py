"""What a model's training state consists of, and how ranks compare and copy it.

The state is its `weights`, `buffers`, `scales` and `optimizer_state`, each a dict by name. To
compare, swap their `checksums`. To copy, use `broadcast_state`, or send each `StatePart` that
differs where a rank may leave meanwhile.
"""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.errors import CollectiveMismatch
from nbdist.group.transport.staging import memory_of

_PER_DEVICE = ("fused", "foreach", "capturable")


def weights(model: Module) -> dict[str, Tensor]:
    return {_uncompiled(name): it for name, it in model.named_parameters()}


def buffers(model: Module) -> dict[str, Tensor]:
    """Those that a checkpoint would hold. The others are caches."""
    saved = {
        id(buffer)
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    }
    return {_uncompiled(name): it for name, it in model.named_buffers() if id(it) in saved}


def scales(model: Module) -> dict[str, Tensor]:
    """Of quantized weights. bitsandbytes keeps them in no parameter or buffer."""
    return {name: it for name, it in _quantization(model) if isinstance(it, Tensor)}


def optimizer_state(model: Module, optimizer: Optimizer) -> dict[str, Tensor]:
    return {
        f"{name} ({key})": value
        for name, weight in weights(model).items()
        for key, value in optimizer.state.get(weight, {}).items()
        if type(value) is Tensor and value.layout is torch.strided
    }


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _quantization(model: Module) -> Iterator[tuple[str, object]]:
    """The scales and the settings."""
    for prefix, layer in model.named_modules():
        for own_name, weight in layer.named_parameters(recurse=False):
            name = _uncompiled(f"{prefix}.{own_name}").lstrip(".")
            path, state = f"{name}.quant_state", getattr(weight, "quant_state", None)
            while state is not None:  # 4 bits. The scales may be quantized in their turn.
                for key in ("absmax", "code", "offset", "quant_type", "blocksize", "dtype"):
                    yield f"{path}.{key}", getattr(state, key, None)
                yield f"{path}.repacked", getattr(state, "packing_format_for_cpu", False)
                path, state = f"{path}.state2", getattr(state, "state2", None)
            if hasattr(weight, "SCB"):  # 8 bits. The first step moves the scales to the layer.
                moved = getattr(getattr(layer, "state", None), "SCB", None)
                yield f"{name}.SCB", moved if weight.SCB is None else weight.SCB


def checksum(tensors: Iterable[Tensor]) -> int:
    """Of every byte, or of this rank's shards. It needs no memory on a card."""
    total = 0
    for tensor in tensors:
        local = getattr(tensor, "to_local", tensor.detach)().detach()
        for part in dense_parts(local.cpu()):
            total = zlib.crc32(memory_of(part.resolve_conj().contiguous()), total)
    return total


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """A buffer may be sparse, as a graph's adjacency is."""
    if tensor.layout is torch.strided:
        return [tensor]
    entries = tensor.to_sparse_coo().coalesce()
    return [entries.indices(), entries.values()]


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: checksum([tensor]) for name, tensor in tensors.items()}


class StatePart(NamedTuple):
    checksum: int
    get: Callable[[], Any]
    put: Callable[[Any], None]

    def dump(self) -> bytes:
        file = io.BytesIO()
        torch.save(self.get(), file)
        return file.getvalue()

    def load(self, data: bytes) -> None:
        self.put(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False))


def tensor_parts(tensors: Mapping[str, Tensor]) -> dict[str, StatePart]:
    def part(tensor: Tensor) -> StatePart:
        def put(value: Tensor) -> None:
            if tensor.shape != value.shape:  # An observer's buffers grow as it sees data.
                tensor.resize_(value.shape)
            tensor.detach().copy_(value)

        return StatePart(checksum([tensor]), lambda: tensor.detach().to("cpu", copy=True), put)

    return {name: part(tensor) for name, tensor in tensors.items()}


def load_state(holder: Any, state: Any) -> None:
    """Another rank's `state_dict`. An optimizer keeps the settings that suit its own device."""
    if isinstance(holder, Optimizer) and "param_groups" in state:
        for theirs, own in zip(state["param_groups"], holder.param_groups, strict=False):
            theirs.update({key: own[key] for key in _PER_DEVICE if key in own})
    holder.load_state_dict(state)


def broadcast_state(holder: Any, source: int) -> None:
    """Call on all ranks, with a tensor, a model, or anything else that has a `state_dict`."""
    if isinstance(holder, Tensor):
        dist.broadcast(holder.detach(), source)
    elif isinstance(holder, Module):
        _broadcast_model(holder, source)
    else:
        _broadcast_state_dict(holder, source)


def _broadcast_model(model: Module, source: int) -> None:
    tensors = [*model.parameters(), *model.buffers(), *scales(model).values()]
    if any(hasattr(tensor, "to_local") for tensor in tensors):
        raise TypeError("Cannot resync a sharded model: its ranks hold different weights.")
    settings = [it for _, it in _quantization(model) if not isinstance(it, Tensor)]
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


class _Placeholder:
    """Stands for a tensor in a state dict, so that only small things are pickled."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype

    def allocate(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


def _broadcast_state_dict(holder: Any, source: int) -> None:
    """An optimizer may have no state yet, so the source describes its own."""
    is_source = dist.get_rank() == source
    state = holder.state_dict() if is_source else None
    outline = [_map_leaves(state, Tensor, _Placeholder)]
    dist.broadcast_object_list(outline, source)
    if not is_source:
        state = _map_leaves(outline[0], _Placeholder, _Placeholder.allocate)
    _map_leaves(state, Tensor, lambda tensor: dist.broadcast(tensor.detach(), source))
    if not is_source:
        load_state(holder, state)  # An optimizer moves its state to its parameters' device.


def _map_leaves(value: Any, leaf: type, change: Any) -> Any:
    if isinstance(value, leaf):
        return change(value)
    if type(value) is dict:
        return {key: _map_leaves(item, leaf, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, leaf, change) for item in value)
    return value
