"""Gradients travel in pieces, which are added up as they arrive. Only host memory is touched."""

import mmap
from collections import Counter
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from nbdist.features.together.accumulation.messages import Addend

_LEAST_PIECE, _MOST_PIECE = 1 << 15, 1 << 18  # Values.
_PIECES = 32  # About so many, between those sizes.
_MAPPED_BYTES = 64 << 10


def divide(count: int, owners: Sequence[int]) -> dict[int, list[range]]:
    """Each owner's pieces. They take turns, so a backward pass soon has some for every owner."""
    size = max(1 << (count // _PIECES).bit_length(), _LEAST_PIECE)
    size = min(size, _MOST_PIECE, count // len(owners) + 1)
    spans = [range(at, min(at + size, count)) for at in range(0, count, size)]
    return {owner: spans[turn :: len(owners)] for turn, owner in enumerate(owners)}


def kept(data: bytes) -> bytes:
    """A writable copy, outside the heap: malloc keeps what was freed, for each thread apart."""
    memory = mmap.mmap(-1, len(data)) if len(data) >= _MAPPED_BYTES else bytearray(len(data))
    memory[:] = data
    return cast(bytes, memoryview(memory))


def values_of(data: bytes, kind: str) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, kind))


class PieceSums:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # Of the pieces from each rank.
        self.sums: dict[tuple[range, str], Tensor] = {}  # Ranks that disagree must not collide.

    def add(self, rank: int, addend: Addend, data: bytes) -> None:
        span = range(addend.start, addend.stop)
        if (total := self.sums.get((span, addend.kind))) is None:
            dtype = getattr(torch, addend.kind)
            with torch.inference_mode(False):  # The user's thread reads too, in any collective.
                self.sums[span, addend.kind] = torch.frombuffer(kept(data), dtype=dtype)
        else:
            total += values_of(data, addend.kind)
        self.counts[rank] += 1
