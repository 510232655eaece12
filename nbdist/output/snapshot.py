"""A transcript in a form that fits one message."""

from typing import Any

from msgspec import Struct

from nbdist.output.transcript import Line, Transcript

_MAX_DISPLAY_BYTES = 8 * 2**20


class Printed(Struct, tag="printed", array_like=True):
    stream: str
    text: str  # One line, with the controls that redraw or end it.
    continues: bool


class Displayed(Struct, tag="displayed", array_like=True):
    data: dict[str, Any]
    metadata: dict[str, Any]
    id: str


class Snapshot(Struct):
    entries: list[Printed | Displayed]
    cut: int


def take_snapshot(transcript: Transcript) -> Snapshot:
    entries: list[Printed | Displayed] = []
    room = _MAX_DISPLAY_BYTES
    for entry in reversed((*transcript.head, *transcript.tail)):  # The newest pictures come first.
        if isinstance(entry, Line):
            text = "\r" * entry.redrawn + entry.text + "\n" * entry.complete
            entries.append(Printed(entry.stream, text, entry.continues))
        elif (size := len(entry.identity) + len(entry.text)) <= room:
            room -= size
            entries.append(Displayed(entry.data, entry.metadata, entry.id))
        else:
            entries.append(Displayed({"text/plain": "[too large to be shown again]"}, {}, entry.id))
    return Snapshot(entries[::-1], transcript.cut)


def restore_snapshot(transcript: Transcript, snapshot: Snapshot) -> None:
    """Replaces what the transcript holds. An unfinished line can go on afterwards."""
    transcript.clear()
    for entry in snapshot.entries:
        if isinstance(entry, Printed):
            transcript.write_line(entry.stream, entry.text, entry.continues)
        else:
            transcript.display(entry.data, entry.metadata, entry.id)
    transcript.cut += snapshot.cut
