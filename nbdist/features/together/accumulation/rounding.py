"""Telling weights that differ only by rounding from weights that are different.

From one seed, Windows and Linux draw new weights that differ in the last bit. In half precision, a
few then round to the neighbouring value.
"""

import math
from collections.abc import Mapping

import torch

from nbdist.features.together.accumulation.lockstep import Lockstep
from nbdist.group.models.training_state import StatePart

_TOLERANCE = 1e-3  # Of a tensor's norm. Rounding in bfloat16 gives up to a fifth of this.
_SUMS, _CHUNK = 8, 2**16


def differing_by_rounding(
    ranks: Lockstep, weights: Mapping[str, torch.Tensor], parts: Mapping[str, StatePart]
) -> dict[str, StatePart]:
    """The parts of those that differ, if rounding explains them all. Every rank gets one answer."""
    own = {name: parts[name].checksum for name, it in weights.items() if it.is_floating_point()}
    checksums = ranks.values("a comparison of weights", own).values()
    differing = [name for name in own if any(it[name] != own[name] for it in checksums)]
    # A generator's integers are the same on every system.
    signs = torch.randint(
        2, (_SUMS, _CHUNK), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    signs = signs.float() * 2 - 1
    sums = {name: _signed_sums(weights[name], signs) for name in differing}
    first, *others = ranks.values("a comparison of weights", sums).values()
    for name, its_sums in first.items():
        if not all(
            math.dist(it[name], its_sums) <= _TOLERANCE * math.hypot(*its_sums) for it in others
        ):
            return {}  # Then a small difference elsewhere may be training too, and must be kept.
    return {name: parts[name] for name in differing}


def _signed_sums(weight: torch.Tensor, signs: torch.Tensor) -> list[float]:
    """Two tensors' sums are about as far apart as the tensors, so no tensor need travel."""
    chunks = weight.detach().cpu().flatten().split(_CHUNK)
    return torch.stack([(signs[:, : len(it)] * it.float()).sum(1) for it in chunks]).sum(0).tolist()
