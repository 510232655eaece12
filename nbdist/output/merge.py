"""Merging the ranks' output, so that what is equal is shown once."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbdist.output.alignment import align as align
from nbdist.output.alignment import group_equal as group_equal
from nbdist.output.transcript import Entry, Line
from nbdist.ranks import name_ranks

_VALUE = re.compile(r"\W{0,9}(\d|[\w.]+\(|(True|False|None|nan|inf)\b)|[\[({'\"]")
_WORD = re.compile(r"\w")
_TRACEBACK = "Traceback (most recent call last):"


class Bundle(NamedTuple):
    """One Jupyter display."""

    data: dict[str, Any]
    metadata: dict[str, Any]

    @classmethod
    def of_text(cls, text: str) -> "Bundle":
        return cls({"text/plain": text}, {})

    @property
    def text(self) -> str:
        return str(self.data.get("text/plain", ""))

    @property
    def is_text(self) -> bool:
        return self.data.keys() <= {"text/plain"}


class Item(NamedTuple):
    """What is compared between ranks. Hashable; `rich` holds a display's identity."""

    text: str
    rich: str = ""
    owner: int | None = None
    displayed: bool = False


def label(ranks: Iterable[int]) -> str:
    return f"[{name_ranks(ranks)}]"


def labelled(ranks: Iterable[int], text: str) -> list[str]:
    prefix = label(ranks)
    return [f"{prefix} {line}" if line else prefix for line in text.split("\n")]


def itemise(rank: int, entries: Iterable[Entry], displays: dict[str, Bundle]) -> list[Item]:
    """A rank's entries as items. Adds its rich displays to `displays`, by identity."""
    items: list[Item] = []
    paragraph: list[str] = []

    def close_paragraph() -> None:
        if paragraph:
            items.append(Item("\n".join(paragraph)))
            paragraph.clear()

    for entry in entries:
        if not (isinstance(entry, Line) and _continues(paragraph, entry)):
            close_paragraph()
        if not isinstance(entry, Line):
            if entry.is_text:
                items.append(Item(entry.text.rstrip("\n"), displayed=True))
            else:
                displays.setdefault(entry.identity, Bundle(entry.data, entry.metadata))
                items.append(Item("", entry.identity, displayed=True))
        elif not entry.redrawn:
            paragraph.append(entry.text)
        elif entry.text.strip():  # A finished bar may have wiped itself.
            items.append(Item(entry.text.rstrip(), owner=rank))
    close_paragraph()
    return items


def _continues(paragraph: Sequence[str], line: Line) -> bool:
    """A table, a matrix or a traceback is compared whole, never row by row."""
    if line.redrawn or not paragraph:
        return False
    ends_a_traceback = paragraph[0] == _TRACEBACK and paragraph[-1][:1].isspace()
    return line.continues or line.text[:1].isspace() or ends_a_traceback


def _leans(above: Item, item: Item) -> bool:
    """A value belongs to the heading above it, and a blank line or a rule says nothing alone."""
    if item.displayed or above.owner is not None:
        return False
    if above.text.rstrip().endswith(":") or not _WORD.search(item.text):
        return True
    return bool(_VALUE.match(item.text)) and not (above.displayed or _VALUE.match(above.text))


def merge(items: Mapping[int, Sequence[Item]], displays: Mapping[str, Bundle]) -> list[Bundle]:
    """Runs of labelled text, with each rich display between them under its own label."""
    bundles: list[Bundle] = []
    lines: list[str] = []
    for ranks, item in align(items, _leans):
        lines += labelled(ranks, item.text)
        if item.rich:
            bundles += Bundle.of_text("\n".join(lines)), displays[item.rich]
            lines = []
    return [*bundles, Bundle.of_text("\n".join(lines))] if lines else bundles
