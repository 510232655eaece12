"""Numbers at four bits each, with a scale for every 256. It all runs on the tensor's device.

Unpacking is one multiplication, which every device rounds alike.
"""

import torch
from torch import Tensor

_BLOCK = 256
_LEVELS = 7  # On each side of zero, so that zero stays zero.
_SCALE_BYTES = 4
_BLOCK_BYTES = _BLOCK // 2 + _SCALE_BYTES


def pack(values: Tensor) -> Tensor:
    """Bytes for a flat tensor. A block with a NaN or an infinity unpacks as not finite."""
    blocks = torch.nn.functional.pad(values.float(), (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    scales = blocks.abs().amax(1, keepdim=True) / _LEVELS
    levels = (blocks / scales).nan_to_num_(0).round_().clamp_(-_LEVELS, _LEVELS).add_(_LEVELS)
    low, high = levels.chunk(2, 1)
    codes = low.add(high, alpha=16).to(torch.uint8)
    return torch.cat([scales.view(-1).view(torch.uint8), codes.view(-1)])


def unpack(packed: Tensor, count: int) -> Tensor:
    """The first `count` values, in float32."""
    scales = scales_of(packed)
    codes = packed[scales.nbytes :].view(-1, _BLOCK // 2)
    levels = torch.cat([codes & 15, codes >> 4], 1).float().sub_(_LEVELS)
    return levels.mul_(scales[:, None]).view(-1)[:count]


def scales_of(packed: Tensor) -> Tensor:
    return packed[: len(packed) // _BLOCK_BYTES * _SCALE_BYTES].view(torch.float32)
