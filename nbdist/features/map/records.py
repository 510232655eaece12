"""The files of tasks and of results. They only grow, so a crash can spoil only their end.

After a line with the version, each record is its header's length, the header, a packed value's
bytes if it has one, and a CRC-32 of those. A file of tasks ends with an index.
"""

import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from nbdist.errors import NbdistError
from nbdist.packing.layout import Layout
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES

_NAME = b"nbdist map "
FIRST_LINE = _NAME + b"1\n"
_WORD, _OFFSET = struct.Struct("<I"), struct.Struct("<Q")


class Header(msgspec.Struct, array_like=True):
    kind: Literal["task", "began", "result", "results", "failed", "passed on"]
    items: list[int]
    layout: Layout | None = None
    text: str = ""  # How they failed.
    task: int | None = None  # The one that began.


_decode = msgspec.msgpack.Decoder(Header).decode


@dataclass
class StoredRecord:
    header: Header
    value: Arriving | NbdistError | None  # An error, if this process cannot hold it.

    def unpack(self) -> object:
        if isinstance(self.value, NbdistError):
            raise self.value
        assert self.value
        (value,) = self.value.unpack().values()
        return value


def write(file: BinaryIO, header: Header, packed: Packed | None = None) -> None:
    header.layout, size = (packed.layout, packed.layout.size) if packed else (None, 0)
    encoded = msgspec.msgpack.encode(header)
    file.write(_WORD.pack(len(encoded)) + encoded)
    check = zlib.crc32(encoded)
    for offset in range(0, size, CHUNK_BYTES):
        assert packed
        file.write(chunk := packed.read(offset, min(CHUNK_BYTES, size - offset)))
        check = zlib.crc32(chunk, check)
    file.write(_WORD.pack(check))


def check_version(file: BinaryIO) -> bool:
    """Read the first line. False if it is not whole."""
    line = file.readline(64)
    if line != FIRST_LINE and line.startswith(_NAME) and line.endswith(b"\n"):
        raise NbdistError(f"{file.name} was written by a newer nbdist: update this one.")
    return line == FIRST_LINE


def read(file: BinaryIO, end: int) -> StoredRecord | None:
    """None if the next record is spoilt, or is not whole before the offset `end`."""
    if (room := end - file.tell() - 2 * _WORD.size) < 0:
        return None
    (length,) = _WORD.unpack(file.read(_WORD.size))
    try:
        header = _decode(encoded := file.read(length if length <= room else 0))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    size = header.layout.size if header.layout else 0
    if length + size > room:
        return None
    value: Arriving | NbdistError | None
    try:
        value = Arriving(header.layout) if header.layout else None
    except NbdistError as error:
        value = error
    check = zlib.crc32(encoded)
    for offset in range(0, size, CHUNK_BYTES):
        check = zlib.crc32(chunk := file.read(min(CHUNK_BYTES, size - offset)), check)
        if isinstance(value, Arriving):
            value.write(offset, memoryview(chunk))
    return StoredRecord(header, value) if file.read(_WORD.size) == _WORD.pack(check) else None


def begun_tasks(path: Path) -> set[int]:
    end, begun = path.stat().st_size, set()
    with open(path, "rb") as file:
        if check_version(file):
            while record := read(file, end):
                if record.header.task is not None:
                    begun.add(record.header.task)
    return begun


def write_index(file: BinaryIO, offsets: dict[int, int]) -> None:
    start = file.tell()
    file.write(msgspec.msgpack.encode(offsets) + _OFFSET.pack(start))


class TaskFile:
    def __init__(self, file: BinaryIO) -> None:
        check_version(file)
        stop = file.seek(-_OFFSET.size, 2)
        (self._end,) = _OFFSET.unpack(file.read())
        file.seek(self._end)
        self.offsets = msgspec.msgpack.decode(file.read(stop - self._end), type=dict[int, int])
        self._file = file

    def read(self, task: int) -> StoredRecord:
        self._file.seek(self.offsets[task])
        if (record := read(self._file, self._end)) is None:
            raise NbdistError(f"{self._file.name} is damaged: run the map again, with --rest.")
        return record
