"""Merging the ranks' output, so that what is equal is shown once."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nbdist.output.transcript import Entry, Line
from nbdist.ranks import name_ranks

T = TypeVar("T", bound=Hashable)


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


def label(ranks: Iterable[int]) -> str:
    return f"[{name_ranks(ranks)}]"


def labelled(ranks: Iterable[int], text: str) -> list[str]:
    prefix = label(ranks)
    return [f"{prefix} {line}" if line else prefix for line in text.split("\n")]


def group_equal(values: Mapping[int, T]) -> list[tuple[list[int], T]]:
    """Each distinct value with the ranks that have it, in rank order."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return [(ranks, value) for value, ranks in groups.items()]


def align(sequences: Mapping[int, Sequence[T]]) -> list[tuple[list[int], T]]:
    """Interleave the sequences, keeping each one's order, and join equal items where it allows.

    An item waits while another rank still has it further on, so the two can be shown as one.
    """
    groups = group_equal({rank: tuple(items) for rank, items in sequences.items() if items})
    if len(groups) == 1:
        return [(groups[0][0], item) for item in groups[0][1]]
    left = [Counter(items) for _, items in groups]
    holders = Counter(item for counts in left for item in counts)
    positions = dict.fromkeys(range(len(groups)), 0)
    aligned = []
    while positions:
        heads: dict[T, list[int]] = {}
        for group, position in positions.items():
            heads.setdefault(groups[group][1][position], []).append(group)
        ready = [item for item, members in heads.items() if len(members) == holders[item]]
        for item in ready or [next(iter(heads))]:
            aligned.append(([rank for group in heads[item] for rank in groups[group][0]], item))
            for group in heads[item]:
                left[group][item] -= 1
                holders[item] -= not left[group][item]
                positions[group] += 1
                if positions[group] == len(groups[group][1]):
                    del positions[group]
    return aligned


def itemise(rank: int, entries: Iterable[Entry], displays: dict[str, Bundle]) -> list[Item]:
    """A rank's entries as items. Adds its rich displays to `displays`, by identity."""
    items: list[Item] = []
    paragraph: list[str] = []

    def close_paragraph() -> None:
        if paragraph:
            items.append(Item("\n".join(paragraph)))
            paragraph.clear()

    for entry in entries:
        # Indented lines stay with the one above, or a printed matrix would be merged row by row.
        if not (isinstance(entry, Line) and entry.text[:1].isspace() and not entry.redrawn):
            close_paragraph()
        if not isinstance(entry, Line):
            if entry.is_text:
                items.append(Item(entry.text.rstrip("\n")))
            else:
                displays.setdefault(entry.identity, Bundle(entry.data, entry.metadata))
                items.append(Item("", entry.identity))
        elif not entry.redrawn:
            paragraph.append(entry.text)
        elif entry.text.strip():  # A finished bar may have wiped itself.
            items.append(Item(entry.text.rstrip(), owner=rank))
    close_paragraph()
    return items


def merge(items: Mapping[int, Sequence[Item]], displays: Mapping[str, Bundle]) -> list[Bundle]:
    """Runs of labelled text, with each rich display between them under its own label."""
    bundles: list[Bundle] = []
    lines: list[str] = []
    for ranks, item in align(items):
        lines += labelled(ranks, item.text)
        if item.rich:
            bundles += Bundle.of_text("\n".join(lines)), displays[item.rich]
            lines = []
    return [*bundles, Bundle.of_text("\n".join(lines))] if lines else bundles
