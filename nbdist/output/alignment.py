"""Laying several ranks' sequences out as one, so that each can still be read by itself. Pure.

Ranks that have parted meet again only at an item which all of them have in the same place.
Until then, the items of one rank follow each other.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

Leans = Callable[[T, T], bool]  # Whether the second item needs the first above it to be understood.


def group_equal(values: Mapping[int, T]) -> list[tuple[list[int], T]]:
    """Each distinct value with the ranks that have it, in rank order."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return [(ranks, value) for value, ranks in groups.items()]


def align(
    sequences: Mapping[int, Sequence[T]], leans: Leans[T] = lambda above, item: False
) -> list[tuple[list[int], T]]:
    """Every item of every sequence, in its order, with the ranks that share it."""
    groups = group_equal({rank: tuple(items) for rank, items in sequences.items() if items})
    everyone = sorted(rank for ranks, _ in groups for rank in ranks)
    if len(groups) < 2:
        return [(everyone, item) for _, items in groups for item in items]
    rows = [items for _, items in groups]
    aligned: list[tuple[list[int], T]] = []
    starts = [0] * len(rows)
    for ends in (*_meetings(rows, leans), list(map(len, rows))):
        if ends != starts:
            parts = zip(groups, starts, ends, strict=True)
            apart = {rank: row[start:end] for (ranks, row), start, end in parts for rank in ranks}
            aligned += _one_after_another(apart, leans)
        if ends[0] < len(rows[0]):
            aligned.append((everyone, rows[0][ends[0]]))
        starts = [end + 1 for end in ends]
    return aligned


def _one_after_another(
    sequences: Mapping[int, Sequence[T]], leans: Leans[T]
) -> Iterator[tuple[list[int], T]]:
    """Only the ranks that begin alike are merged further."""
    for ranks, first in group_equal({rank: row[0] for rank, row in sequences.items() if row}):
        yield ranks, first
        yield from align({rank: sequences[rank][1:] for rank in ranks}, leans)


def _meetings(rows: Sequence[tuple[T, ...]], leans: Leans[T]) -> Iterator[list[int]]:
    """Where each item that is shown once for all the rows stands in them."""
    places: list[dict[T, list[int]]] = [{} for _ in rows]
    for row, found in zip(rows, places, strict=True):
        for place, item in enumerate(row):
            found.setdefault(item, []).append(place)
    ending = _common_ending(rows)
    starts = [0] * len(rows)

    def next_places(item: T) -> list[int]:
        """Empty unless every row has it still to come."""
        ahead = []
        for found, start in zip(places, starts, strict=True):
            if item not in found or found[item][-1] < start:
                return []
            ahead.append(found[item][bisect_left(found[item], start)])
        return ahead

    def may_meet(ends: list[int]) -> bool:
        skips = {end - start for start, end in zip(starts, ends, strict=True)} - {0}
        left = {len(row) - end for row, end in zip(rows, ends, strict=True)}
        closes = len(left) == 1 and max(left) <= ending
        behind = zip(rows, starts, ends, strict=True)
        if any(end > start and leans(row[end - 1], row[end]) for row, start, end in behind):
            return closes and skips == {1}  # It then stands right under all that it leans on.
        return closes or len(skips) < 2

    def next_meeting() -> list[int]:
        for skip in range(max(len(row) - start for row, start in zip(rows, starts, strict=True))):
            ahead = (row[at + skip : at + skip + 1] for row, at in zip(rows, starts, strict=True))
            for item in dict.fromkeys(item for one in ahead for item in one):
                if (ends := next_places(item)) and may_meet(ends):
                    return ends
        return []

    while ends := next_meeting():
        yield ends
        starts = [end + 1 for end in ends]


def _common_ending(rows: Sequence[tuple[T, ...]]) -> int:
    backwards = enumerate(zip(*map(reversed, rows), strict=False))
    return next((count for count, items in backwards if len(set(items)) > 1), min(map(len, rows)))
