"""A cell's start and end are not calls, so nothing else would fail if one cannot be read."""

from msgspec import Struct

from nbdist.protocol.encoding import Packet, Unreadable, pack, tag_of
from nbdist.protocol.messages import CellEnd, CellFault, Execute

_FORMS = {tag_of(form): form for form in (Execute, CellEnd)}


class _Numbered(Struct):
    id: int


class _AboutCell(Struct):
    cell: int | _Numbered


def end_if_unreadable(packet: Packet, slot: int) -> bytes | None:
    """The failed end of the cell that this packet should have started or ended."""
    if form := _FORMS.get(packet.tag):
        try:
            packet.read(form)
        except Unreadable as error:
            cell = packet.read(_AboutCell).cell
            fault = CellFault("NbdistError", str(error), "")
            number = cell if isinstance(cell, int) else cell.id
            return pack(CellEnd(number, "raised", fault), (slot,))
    return None
