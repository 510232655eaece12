"""The size of a chunk of bulk data, and how files are described ahead of theirs."""

from msgspec import Struct

CHUNK_BYTES = 2**20


class Entry(Struct, array_like=True, frozen=True):
    path: str  # From the working folder, with forward slashes, spelled as its sender has it.
    size: int
    digest: bytes
    executable: bool = False


class Listing(Struct):
    entries: list[Entry]
    ignored: list[str]  # The first few paths that a .gitignore left out.
