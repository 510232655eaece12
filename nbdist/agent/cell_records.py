"""The cells that this machine's ranks were given, for a notebook that restarts. Pure."""

from dataclasses import dataclass

from nbdist.protocol import messages as m
from nbdist.protocol.reports import Cell


@dataclass
class _Given:
    slot: int
    rank: int  # Its number at the time.
    cell: Cell
    has_begun: bool
    end: m.CellEnd | m.Died | None = None
    end_number: int = 0  # Where that end stands in the link's sequence.


class CellRecords:
    """A background cell's record lasts until `%dist_wait` has shown it; another's, to the next."""

    def __init__(self) -> None:
        self._records: dict[tuple[int, int], _Given] = {}  # By slot and cell, the oldest first.

    @property
    def any_unfinished(self) -> bool:
        return any(it.end is None for it in self._records.values())

    @property
    def is_empty(self) -> bool:
        return not self._records

    def holds(self, slot: int, cell: int) -> bool:
        return (slot, cell) in self._records

    def add(self, slot: int, rank: int, cell: Cell) -> None:
        if not cell.after:
            self._forget_foreground(slot)
        self._records[slot, cell.id] = _Given(slot, rank, cell, has_begun=not cell.after)

    def on_begin(self, slot: int, cell: int) -> Cell:
        record = self._records[slot, cell]
        record.has_begun = True
        return record.cell

    def on_end(self, slot: int, end: m.CellEnd, number: int) -> None:
        if record := self._records.get((slot, end.cell)):
            record.end, record.end_number = end, number

    def on_death(self, slot: int, death: m.Died) -> None:
        self._forget_foreground(slot)
        for record in self._records.values():
            if record.slot == slot:
                never_began = m.dropped(record.cell.id, f"rank {record.rank} has ended")
                record.end = record.end or (death if record.has_begun else never_began)
                record.end_number = 0  # The next kernel in this slot is not busy with it.

    def on_new_notebook(self, resent: int) -> list[m.Unshown]:
        """The link's numbers have begun again. Gives what to tell the notebook."""
        for record in self._records.values():
            record.end_number = min(record.end_number, resent)
        return [
            m.Unshown(it.cell, it.rank, it.end)
            for it in self._records.values()
            if it.end and it.cell.background
        ]

    def forget(self, cell: int) -> None:
        self._records = {key: it for key, it in self._records.items() if it.cell.id != cell}

    def clear(self) -> None:
        self._records.clear()

    def unreported(self, heard: int, begun: bool) -> dict[int, tuple[Cell, ...]]:
        """By slot: the cells that have not ended, or whose end the notebook has not heard."""
        cells: dict[int, tuple[Cell, ...]] = {}
        for it in self._records.values():
            if it.has_begun == begun and (it.end is None or it.end_number > heard):
                cells[it.slot] = *cells.get(it.slot, ()), it.cell
        return cells

    def _forget_foreground(self, slot: int) -> None:
        self._records = {
            key: it for key, it in self._records.items() if it.slot != slot or it.cell.background
        }
