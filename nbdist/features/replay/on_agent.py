"""Keeps each rank's latest output, for a notebook that restarts and has lost its own record."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from nbdist.agent.agent_host import AgentHost
from nbdist.features.replay.messages import Recall, Recalled, RecallUnshown
from nbdist.output.snapshot import take_snapshot
from nbdist.output.transcript import Transcript
from nbdist.protocol import messages as m
from nbdist.protocol.encoding import Packet, Unreadable, pack, tag_of
from nbdist.protocol.reports import Cell

_CELLS_KEPT = 4
_FORMS = {
    tag_of(form): form for form in (m.Execute, m.Begin, m.Text, m.Display, m.Clear, m.CellEnd)
}


def install(host: AgentHost) -> None:
    record = _History(host)
    host.overhear(record.overhear)
    host.serve(Recall, record.recall)
    host.serve(RecallUnshown, record.recall_unshown)
    host.on_gap = record.send_again


@dataclass
class _Kept:
    cell: Cell
    transcript: Transcript = field(default_factory=Transcript)
    end: m.CellEnd | None = None

    @property
    def may_print(self) -> bool:
        return self.end is None or self.end.lingering

    @property
    def is_blank(self) -> bool:
        return not (self.may_print or self.transcript.head or (self.end and self.end.fault))


class _History:
    def __init__(self, host: AgentHost) -> None:
        self._host = host
        self._by_slot: defaultdict[int, list[_Kept]] = defaultdict(list)

    def overhear(self, slot: int, packet: Packet) -> None:
        if (form := _FORMS.get(packet.tag)) is None:
            return
        try:
            message = packet.read(form)
        except Unreadable:  # Whoever it is meant for reports that.
            return
        cells = self._by_slot[slot]
        if isinstance(message, m.Execute) and message.cell.after:  # `Begin` follows in its turn.
            return
        if isinstance(message, m.Execute | m.Begin):
            recent = [it.cell.id for it in cells if not it.is_blank][-_CELLS_KEPT:]
            cells[:] = [it for it in cells if it.cell.id in recent or self._is_unshown(slot, it)]
            cells.append(_Kept(message.cell))
        elif cells:
            _note(cells, message)

    def recall(self, asked: Recall) -> None:
        self._send(lambda slot, kept: kept.cell.id <= asked.last)

    def recall_unshown(self, _: RecallUnshown) -> None:
        self._send(lambda slot, kept: self._host.cells.holds(slot, kept.cell.id))

    def send_again(self, of_slot: int, cell: int) -> None:
        self._send(lambda slot, kept: (slot, kept.cell.id) == (of_slot, cell))

    def _is_unshown(self, slot: int, kept: _Kept) -> bool:
        return kept.cell.background and self._host.cells.holds(slot, kept.cell.id)

    def _send(self, is_wanted: Callable[[int, _Kept], bool]) -> None:
        for slot, cells in self._by_slot.items():
            for kept in cells:
                if is_wanted(slot, kept):
                    recalled = Recalled(kept.cell, take_snapshot(kept.transcript), kept.end)
                    self._host.send(pack(recalled, (slot,)))


def _note(cells: list[_Kept], message: object) -> None:
    def transcript_of(cell: int) -> Transcript:
        own = (it for it in cells if it.cell.id == cell and it.may_print)
        return next(own, cells[-1]).transcript

    match message:
        case m.Text(cell, stream, text, blocks):
            transcript_of(cell).write(stream, text, blocks)
        case m.Display(update=True):
            for kept in cells:
                kept.transcript.update(message.data, message.metadata, message.id)
        case m.Display():
            transcript_of(message.cell).display(message.data, message.metadata, message.id)
        case m.Clear(cell, wait):
            transcript_of(cell).clear(wait)
        case m.CellEnd(dropped=""):
            cells[-1].end = replace(message, result=b"")
