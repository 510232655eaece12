"""Keeping tensors on the disk, since those that a rank saves may not fit its memory."""

import mmap
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nbdist.disk.copying import PARTIAL_SUFFIX
from nbdist.group.transport.staging import memory_of

_ALIGNMENT = 64


def spooled(parts: Iterable[Any], folder: Path | None) -> list[Any]:
    """The parts, taken one at a time, with their tensors mapped from a file in `folder`.

    The system deletes that file with the last of them, or with the process.
    """
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, suffix=PARTIAL_SUFFIX) as file:

        def write(tensor: Tensor) -> Callable[[mmap.mmap], Tensor]:
            # Not through the mapping, where a full disk would end the process.
            start = file.tell()
            file.write(memory_of(tensor.detach().cpu().contiguous()))
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
            return partial(_mapped, start, tensor.shape, tensor.dtype)

        outlines = [tree_map_only(Tensor, write, part) for part in parts]
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0)
    return tree_map_only(partial, lambda read: read(mapping), outlines)


def _mapped(start: int, shape: torch.Size, dtype: torch.dtype, mapping: mmap.mmap) -> Tensor:
    if not shape.numel():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mapping, dtype=dtype, count=shape.numel(), offset=start).view(shape)
