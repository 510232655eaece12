"""Tensors as raw memory and a table of views on it, which any release of torch can read.

Tensors that overlap in memory still do on arrival. A lone slice travels without the rest.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from msgspec import Struct, msgpack

from nbdist.group.transport.staging import dtype_name, memory_of


class _View(Struct, array_like=True):
    storage: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def is_plain(value: object) -> bool:
    """Other kinds (parameters, sparse, nested) pickle themselves in terms of plain ones."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def new_storage(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def flatten(tensors: Sequence[torch.Tensor]) -> tuple[bytes, list[memoryview]]:
    """The table, and the memory. Contiguous CPU tensors are not copied."""
    tensors = [tensor.detach().resolve_conj().resolve_neg() for tensor in tensors]
    views: dict[int, _View] = {}
    storages: list[memoryview] = []
    for indices in _overlapping(tensors):
        group = [tensors[index] for index in indices]
        if len(group) == 1 and len(_span(group[0])) > group[0].nbytes:
            group = [group[0].contiguous()]
        start = min(_span(tensor).start for tensor in group)
        start -= start % max(tensor.itemsize for tensor in group)
        size = max(_span(tensor).stop for tensor in group) - start
        for index, tensor in zip(indices, group, strict=True):
            dtype = dtype_name(tensor.dtype)
            offset = (_span(tensor).start - start) // tensor.itemsize
            views[index] = _View(len(storages), dtype, offset, tuple(tensor.shape), tensor.stride())
        raw = torch.empty(0, dtype=torch.uint8, device=group[0].device)
        storages.append(memory_of(raw.set_(group[0].untyped_storage(), start, (size,), (1,)).cpu()))
    return msgpack.encode([views[index] for index in range(len(tensors))]), storages


def rebuild(table: memoryview, storages: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        torch.empty(0, dtype=getattr(torch, view.dtype), device="cpu").set_(
            storages[view.storage].untyped_storage(), view.offset, view.shape, view.strides
        )
        for view in msgpack.decode(table, type=list[_View])
    ]


def _span(tensor: torch.Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    if not tensor.numel():
        return range(0)
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.itemsize, (first + reach + 1) * tensor.itemsize)


def _overlapping(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        by_storage[tensor.device, storage.data_ptr(), storage.nbytes()].append(index)
    for indices in by_storage.values():
        group: list[int] = []
        end = 0
        for index in sorted(indices, key=lambda index: _span(tensors[index]).start):
            span = _span(tensors[index])
            if group and span.start >= end:
                yield group
                group = []
            group.append(index)
            end = max(end, span.stop)
        yield group
