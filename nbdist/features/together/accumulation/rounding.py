"""Making weights equal that differ only by rounding.

From one seed, Windows and Linux draw new weights that differ in float32's last bits. In half
precision, a few then round to the neighbouring value.
"""

import io
from collections.abc import Mapping

import torch
from torch import Tensor

from nbdist.features.together.accumulation.lockstep import Lockstep
from nbdist.group.models.training_state import StatePart

_TOPIC = "a comparison of weights"
_LAST_BITS = 2**-17  # Of a value's size plus the mean size. `normal_` differs by a third of this.
_NEIGHBOURS = 0.01  # The share of values that may have rounded the other way in half precision.
_CHUNK = 2**20


def remove_rounding(
    ranks: Lockstep,
    weights: Mapping[str, Tensor],
    parts: Mapping[str, StatePart],
    claim: tuple[int, ...],
) -> bool:
    """If rounding explains every difference, all take those of the rank with the greatest claim."""
    own = {name: parts[name].checksum for name in weights}
    everyones = ranks.values(_TOPIC, (claim, own))
    source = max(everyones, key=lambda rank: everyones[rank][0])
    differing = [name for name in own if any(it[name] != own[name] for _, it in everyones.values())]
    differing.sort(key=lambda name: weights[name].numel())
    copies: dict[str, bytes] = {}
    for names in (differing[:1], differing[1:]):  # So that another model is refused at once.
        dumps = [parts[name].dump() for name in names if source == ranks.rank]
        if not (sent := ranks.gather(_TOPIC, payload=dumps).get(source)):  # It has gone.
            return remove_rounding(ranks, weights, parts, claim)
        copies |= zip(names, sent.payload, strict=True)
        is_close = all(
            differ_by_rounding(weights[name].detach().cpu(), torch.load(io.BytesIO(copies[name])))
            for name in names
            if own[name] != everyones[source][1][name]
        )
        if not all(ranks.values(_TOPIC, is_close).values()):
            return False  # Then a small difference elsewhere may be training too, and must be kept.
    for name, data in copies.items():
        parts[name].load(data)
    return bool(copies)


def differ_by_rounding(one: Tensor, other: Tensor) -> bool:
    chunks = (it.flatten().chunk(1 + it.numel() // _CHUNK) for it in (one, other))
    is_alike = one.is_floating_point() and one.shape == other.shape  # A buffer may grow.
    return is_alike and all(_are_close(a.float(), b.float()) for a, b in zip(*chunks, strict=True))


def _are_close(one: Tensor, other: Tensor) -> bool:
    sizes = one.abs().minimum(other.abs())
    allowed = _LAST_BITS * (sizes + sizes.mean())
    is_near = (one - other).abs() <= allowed
    # The values tell, since peft rounds an adapter to the base's dtype and keeps it in float32.
    for dtype in (torch.bfloat16, torch.float16):
        if all(it.to(dtype).float().equal(it) for it in (one, other)):
            if (~is_near).sum() <= 2 + _NEIGHBOURS * len(one):
                is_near |= (one.to(dtype).nextafter(other.to(dtype)) - other).abs() <= allowed
            break
    return bool(is_near.all())
