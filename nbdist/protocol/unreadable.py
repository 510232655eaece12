"""A cell's start and end are not calls, so nothing else would fail if one cannot be read."""

from msgspec import Struct

from nbdist.net.switchboard import Packet, Unreadable, pack
from nbdist.protocol.messages import CellEnd, Execute, Fault

_FORMS = {form.__name__: form for form in (Execute, CellEnd)}


class _Numbered(Struct):
    id: int


class _AboutCell(Struct):
    cell: int | _Numbered


def end_if_unreadable(packet: Packet, slot: int) -> bytes | None:
    """The failed end of the cell that this packet should have started or ended."""
    if form := _FORMS.get(packet.kind):
        try:
            packet.read(form)
        except Unreadable as error:
            cell = packet.read(_AboutCell).cell
            fault = Fault("NbdistError", str(error), "")
            number = cell if isinstance(cell, int) else cell.id
            return pack(CellEnd(number, "raised", fault), (slot,))
    return None
