"""A short description of a call's arguments, by which ranks notice that theirs differ."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbdist.group.models.training_state import checksum

_PIECES = 16
_TOLERANCE = 0.02  # Above the rounding of bfloat16.


def describe(arguments: Mapping[str, Any]) -> dict[str, Any]:
    described = {name: _describe(value) for name, value in arguments.items()}
    return {name: value for name, value in described.items() if value is not None}


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [name for name in {**ours, **theirs} if not _agree(ours.get(name), theirs.get(name))]


class _Sums(list[tuple[float, float]]):
    """The sum and the norm of each piece of a tensor, which another card may have rounded."""


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not value.is_floating_point():
            return tuple(value.shape), checksum([value])
        flat = value.detach().flatten().float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        pairs = [torch.stack([piece.sum(), piece.norm()]) for piece in flat.chunk(_PIECES)]
        return tuple(value.shape), _Sums(torch.stack(pairs).tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    if hasattr(value, "get_seq_length"):  # A cache.
        return int(value.get_seq_length())
    return value if isinstance(value, int | float | str) else None


def _agree(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, _Sums):
        return all(
            math.isclose(total, their_total, abs_tol=_TOLERANCE * norm)
            for (total, norm), (their_total, _) in zip(ours, theirs, strict=True)
        )
    if isinstance(ours, tuple):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    return bool(ours == theirs)
