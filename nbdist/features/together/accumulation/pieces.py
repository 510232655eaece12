"""Gradients travel in pieces, which are added up as they arrive. Only host memory is touched."""

import itertools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from nbdist.features.together.accumulation.messages import Addend

_PIECE = 1 << 18  # Values.


def divide(count: int, owners: Sequence[int]) -> dict[int, list[range]]:
    """An equal slice of so many values for each owner, in pieces."""
    edges = [count * at // len(owners) for at in range(len(owners) + 1)]
    return {
        owner: [range(at, min(at + _PIECE, stop)) for at in range(start, stop, _PIECE)]
        for owner, (start, stop) in zip(owners, itertools.pairwise(edges), strict=True)
    }


def values_of(data: bytes, kind: str) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, kind))


class PieceSums:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # Of the pieces from each rank.
        self.sums: dict[tuple[range, str], Tensor] = {}  # Ranks that disagree must not collide.

    def add(self, rank: int, addend: Addend, data: bytes) -> None:
        span = range(addend.start, addend.stop)
        values = values_of(data, addend.kind)
        if (total := self.sums.get((span, addend.kind))) is None:
            self.sums[span, addend.kind] = values
        else:
            total += values
        self.counts[rank] += 1
