"""Merging the ranks' output, so that what is equal is shown once."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbdist.output.alignment import NUMBER, align
from nbdist.output.transcript import Entry, Line
from nbdist.ranks import name_ranks

_NUMBERS = re.compile(r"(?:[-+]?\d[\d.,]*e?)+")
_FIGURES = re.compile(r"\s*\d.*", re.DOTALL)  # What follows a bar's title.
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
    is_live: bool = False  # A bar, a widget, or a display that is updated.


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
                items.append(Item(entry.text.rstrip("\n"), is_live=entry.is_live))
            else:
                displays.setdefault(entry.identity, Bundle(entry.data, entry.metadata))
                items.append(Item("", entry.identity, is_live=entry.is_live))
        elif not entry.redrawn:
            paragraph.append(entry.text)
        elif entry.text.strip():  # A finished bar may have wiped itself.
            items.append(Item(entry.text.rstrip(), owner=rank, is_live=True))
    close_paragraph()
    return items


def with_leaders_bars(
    items: Mapping[int, Sequence[Item]], displays: Mapping[str, Bundle], leader: int
) -> dict[int, list[Item]]:
    """For ranks that run one program: each shows the leader's copy of a live item."""

    def places(rank: int) -> Iterator[tuple[tuple[str, int], Item]]:
        seen: Counter[str] = Counter()
        for item in items.get(rank, ()):
            kind = " ".join(displays[item.rich].data) if item.rich else _FIGURES.sub("", item.text)
            seen[kind] += item.is_live
            yield (kind, seen[kind] if item.is_live else 0), item

    leaders = {place: item._replace(owner=None) for place, item in places(leader) if item.is_live}
    return {rank: [leaders.get(place, item) for place, item in places(rank)] for rank in items}


def _continues(paragraph: Sequence[str], line: Line) -> bool:
    """A table, a matrix or a traceback is compared whole, never row by row."""
    if line.redrawn or not paragraph:
        return False
    ends_a_traceback = paragraph[0] == _TRACEBACK and paragraph[-1][:1].isspace()
    return line.continues or line.text[:1].isspace() or ends_a_traceback


def _pattern(item: Item, displays: Mapping[str, Bundle]) -> str:
    """What is left of an item without its values."""
    if item.rich:
        return " ".join(displays[item.rich].data)
    if item.owner is not None:
        return "\r"
    return _NUMBERS.sub(NUMBER, "".join(item.text.split()))


def merge(items: Mapping[int, Sequence[Item]], displays: Mapping[str, Bundle]) -> list[Bundle]:
    """Runs of labelled text, with each rich display between them under its own label."""
    bundles: list[Bundle] = []
    lines: list[str] = []
    for ranks, item in align(items, lambda item: _pattern(item, displays)):
        lines += labelled(ranks, item.text)
        if item.rich:
            bundles += Bundle.of_text("\n".join(lines)), displays[item.rich]
            lines = []
    return [*bundles, Bundle.of_text("\n".join(lines))] if lines else bundles
