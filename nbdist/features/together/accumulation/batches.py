"""A few figures for a batch, by which ranks check that their loaders gave them the same one."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

_SAMPLED = 4096  # Values of a picture or a sound.


class BatchFigures(NamedTuple):
    size: int  # Its numbers, which stand for the memory that it needs.
    exact: int  # A checksum of shapes, tokens and labels.
    rough: list[float]  # Machines decode and round a little differently.

    def matches(self, other: "BatchFigures") -> bool:
        pairs = zip(self.rough, other.rough, strict=False)
        return self[:2] == other[:2] and all(math.isclose(*it, rel_tol=1e-2) for it in pairs)


def figures_of(batch: Any) -> BatchFigures:
    leaves = list(_leaves(batch))
    tensors = [it for it in leaves if isinstance(it, Tensor)]
    # Beside tensors, text may be a file's path, which differs between machines.
    size, exact, rough = 0, zlib.crc32(repr([] if tensors else leaves).encode()), []
    for tensor in tensors:
        size += tensor.numel()
        exact = zlib.crc32(repr(tuple(tensor.shape)).encode(), exact)
        values = tensor.detach().reshape(-1)
        if values.is_floating_point() or values.is_complex() or values.dtype is torch.uint8:
            sample = values[:: len(values) // _SAMPLED | 1].cpu().abs().double().nan_to_num(0, 0, 0)
            rough.append(float(sample @ torch.arange(1, len(sample) + 1, device="cpu").double()))
        else:
            exact = zlib.crc32(values.cpu().long().numpy().tobytes(), exact)
    return BatchFigures(size, exact, rough)


def _leaves(value: Any) -> Iterator[Tensor | str | int]:
    if isinstance(value, Tensor):
        if value.layout is torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, numpy.ndarray):
        if value.dtype.kind in "biuf":
            yield torch.tensor(value.copy(), device="cpu")
    elif isinstance(value, str | int):
        yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key])
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _leaves(member)
    else:
        members = getattr(value, "__dict__", {}).values()
        yield from _leaves([it for it in members if isinstance(it, Tensor)])
