"""The end of what a rank has printed, in a mapped file, which outlasts the rank's process.

A rank sends text in batches, so a crash or `os._exit` takes the last batch with it. Its agent reads
that from here. Writing costs no system call.
"""

import mmap
import os
import struct
import sys

_RING_BYTES = 2**20  # More than a rank holds back, or has on its way to the agent.
_TOTAL = struct.Struct("Q")  # Follows the ring: how many bytes were ever written.


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class PrintBuffer:
    def __init__(self, path: str) -> None:
        size = _RING_BYTES + _TOTAL.size
        try:
            with open(path, "r+b", opener=_open_temporary) as file:
                # Not a sparse file: on a full disk, a write to its mapping would end the process.
                file.write(bytes(size))
                file.flush()
                self._ring = mmap.mmap(file.fileno(), size)
        except OSError:  # A full disk must not keep the rank from starting.
            self._ring = mmap.mmap(-1, size)
        self._total = 0

    def write(self, text: str) -> int:
        """Returns the position after `text`."""
        data = encode(text)
        total, data = self._total + len(data), data[-_RING_BYTES:]
        start = (total - len(data)) % _RING_BYTES
        if (over := start + len(data) - _RING_BYTES) > 0:
            self._ring[start:_RING_BYTES], self._ring[:over] = data[:-over], data[-over:]
        else:
            self._ring[start : start + len(data)] = data
        _TOTAL.pack_into(self._ring, _RING_BYTES, total)
        self._total = total
        return total


def _open_temporary(path: str, flags: int) -> int:
    """The file goes once the rank and its agent have both let go of it, however they end."""
    if sys.platform == "win32":
        return os.open(path, flags | os.O_TEMPORARY)
    descriptor = os.open(path, flags)
    os.unlink(path)
    return descriptor


def read_after(content: bytes, position: int) -> str:
    """What the file's `content` holds of the text that followed `position`."""
    if len(content) < _RING_BYTES + _TOTAL.size:  # The rank never mapped it.
        return ""
    (total,) = _TOTAL.unpack_from(content, _RING_BYTES)
    end = total % _RING_BYTES
    in_order = content[end:_RING_BYTES] + content[:end]
    return in_order[max(0, _RING_BYTES - (total - position)) :].decode(errors="replace")
