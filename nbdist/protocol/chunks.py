"""The size of a chunk of bulk data, and how files are described ahead of theirs."""

import hashlib

from msgspec import Struct

CHUNK_BYTES = 2**20


class Entry(Struct, array_like=True, frozen=True):
    path: str  # From the working folder, with forward slashes, spelled as its sender has it.
    size: int
    digest: bytes  # If it is empty, the sender hashes as it sends, and it follows the data.
    executable: bool = False

    @property
    def parts(self) -> tuple[int, int]:
        """Its bytes in a transfer: the data, and a digest that was not known ahead."""
        return self.size, 0 if self.digest else hashlib.sha256().digest_size


class Listing(Struct):
    entries: list[Entry]
    ignored: list[str]  # The first few paths that a .gitignore left out.
