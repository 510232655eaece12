"""What travels ahead of a packed value."""

from msgspec import Struct


class Layout(Struct):
    """How a packed value's bytes divide: its pickle, its tensor table, then these."""

    pickle: int
    table: int
    buffers: list[int]
    storages: list[int]
    code: str  # A function that travels as bytecode, if there is one.
    python: str

    @property
    def size(self) -> int:
        return self.pickle + self.table + sum(self.buffers) + sum(self.storages)
