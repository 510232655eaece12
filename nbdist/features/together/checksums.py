"""Checksums of tensors, worked out on their own device: a frozen model is slow to copy off it."""

import functools
import hashlib
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

_CHUNK = 1 << 20  # Bytes.


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Every byte counts. They are sums of integers, which come out alike on all devices."""
    factors_on = functools.cache(_factors().to)

    def checksum(tensor: Tensor) -> int:
        dense = (tensor.cpu() if tensor.is_mps else tensor).detach().contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        sums = [(it * factors_on(it.device)[: len(it)]).sum(dtype=torch.int32) for it in chunks]
        return zlib.crc32(repr([it.item() for it in sums]).encode())

    return {name: checksum(tensor) for name, tensor in tensors.items()}


@functools.cache
def _factors() -> Tensor:
    noise = bytearray(hashlib.shake_128().digest(4 * _CHUNK))
    return torch.frombuffer(noise, dtype=torch.int32) | 1
