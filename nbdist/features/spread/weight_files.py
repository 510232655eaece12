"""Reads safetensors files in small pieces.

Loading would otherwise hold two copies of a stored tensor beside the converted one, and an
embedding is as large as many layers. A mapped file would stay in memory whole.
"""

import json
import mmap
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import Tensor

from nbdist.errors import NbdistError
from nbdist.group.transport.staging import memory_of

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PIECE = 1 << 18  # Numbers.
_SAMPLE = 4096  # Bytes.


class WeightFile:
    """Stands for what `safe_open` gave, which has checked the file."""

    def __init__(self, path: str, opened: Any) -> None:
        self._path, self._opened = path, opened
        with open(path, "rb") as file:
            self._places = _places(file)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __enter__(self) -> "WeightFile":
        return self

    def __exit__(self, *error: object) -> None:
        self._opened.__exit__(*error)

    def get_slice(self, key: str) -> Any:
        plain = self._opened.get_slice(key)
        if plain.get_dtype() not in _FLOATS:
            return plain
        return _StoredFloats(plain, self._path, self._places[key].start)


class _StoredFloats:
    def __init__(self, plain: Any, path: str, start: int) -> None:
        self._plain, self._path, self._start = plain, path, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._plain[index]

    def read(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        stored, place = _FLOATS[self.get_dtype()], "cpu" if device is None else device
        weight = torch.empty(self.get_shape(), dtype=dtype or stored, device=place)
        # From the heap, each buffer would leave a hole between two weights.
        buffer = torch.frombuffer(mmap.mmap(-1, _PIECE * stored.itemsize), dtype=stored)
        with open(self._path, "rb") as file:
            file.seek(self._start)
            for part in weight.view(-1).split(_PIECE):
                piece = buffer[: len(part)]
                if file.readinto(memory_of(piece)) != piece.nbytes:
                    raise NbdistError(f"{self._path} changed while it was read. Load it again.")
                part.copy_(piece)
        return weight


def read(plain: Callable[..., Tensor], stored: Any, device: Any = None, dtype: Any = None) -> Any:
    """In place of the function by which transformers reads one tensor."""
    if isinstance(stored, _StoredFloats):
        return stored.read(device, dtype)
    return plain(stored, device, dtype)


def sample_checksums(files: list[str]) -> dict[str, int]:
    """Of the start of each stored tensor, other ranks' too. That tells two trainings apart."""
    found = {}
    for name in filter(lambda it: str(it).endswith(".safetensors"), files):
        with open(name, "rb") as file:
            for key, place in _places(file).items():
                file.seek(place.start)
                found[key] = zlib.crc32(file.read(len(place[:_SAMPLE])))
    return found


def _places(file: BinaryIO) -> dict[str, range]:
    length = int.from_bytes(file.read(8), "little")
    return {
        key: range(*(8 + length + at for at in entry["data_offsets"]))
        for key, entry in json.loads(file.read(length)).items()
        if key != "__metadata__"
    }
