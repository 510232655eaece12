"""Laying several ranks' sequences out as one, so that each can still be read by itself. Pure.

An item is shared only at the same place on all ranks, counted from the beginning or from the end.
Its pattern, such as "accuracy #", tells a place from a coincidence. In any doubt, each rank's items
follow each other whole.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise, takewhile
from typing import TypeVar

from nbdist.ranks import group_equal

T = TypeVar("T", bound=Hashable)

NUMBER = "#"  # What stands for a number in a pattern.


def align(
    sequences: Mapping[int, Sequence[T]], pattern_of: Callable[[T], str]
) -> list[tuple[list[int], T]]:
    """Every item of every sequence, in its order, with the ranks that share it."""
    sequences = {rank: tuple(items) for rank, items in sequences.items() if items}
    if len(set(sequences.values())) < 2:
        return list(_rank_by_rank(sequences))
    pattern_of = cache(pattern_of)
    ending = _common_ending(list(sequences.values()), pattern_of)
    bodies = {rank: items[: len(items) - len(ending)] for rank, items in sequences.items()}
    aligned: list[tuple[list[int], T]] = []
    for stretch in _stretches(list(bodies.values()), pattern_of):
        aligned += _rank_by_rank({rank: items[stretch] for rank, items in bodies.items()})
    return aligned + [(sorted(sequences), item) for item in ending]


def _rank_by_rank(sequences: Mapping[int, Sequence[T]]) -> Iterator[tuple[list[int], T]]:
    return ((ranks, item) for ranks, items in group_equal(sequences) for item in items)


def _stretches(sequences: list[Sequence[T]], pattern_of: Callable[[T], str]) -> list[slice]:
    """Each place at which the ranks agree, and what lies between; or else the whole."""
    places = [
        {items[at] for items in sequences if at < len(items)}  # A rank may be behind.
        for at in range(max(map(len, sequences)))
    ]
    if any(len(set(map(pattern_of, items))) > 1 for items in places):
        return [slice(None)]
    patterns = [pattern_of(next(iter(items))) for items in places]
    differing = {pattern for pattern, items in zip(patterns, places, strict=True) if len(items) > 1}
    opening = takewhile(lambda pattern: pattern not in differing, patterns)
    # An equal line that first comes after a difference may be a value under differing headings.
    if set(patterns).difference(differing, opening):
        return [slice(None)]
    agreed = [at for at, pattern in enumerate(patterns) if pattern not in differing]
    cuts = sorted({0, *agreed, *(at + 1 for at in agreed), len(places)})
    return [slice(start, end) for start, end in pairwise(cuts)]


def _common_ending(sequences: list[Sequence[T]], pattern_of: Callable[[T], str]) -> list[T]:
    """Such as a closing result. An epoch's value is none, nor is one after unequal epochs."""
    if all(items[1:] == sequences[0][1:] for items in sequences):  # Each first says who it is.
        return list(sequences[0][1:])
    counts = [Counter(map(pattern_of, items)) for items in sequences]
    for pattern in counts[0]:
        times = {count[pattern] for count in counts}
        if NUMBER in pattern and len(times) > 1 and 0 not in times:
            return []
    ending = []
    for items in zip(*map(reversed, sequences), strict=False):
        if len(set(items)) > 1 or any(count[pattern_of(items[0])] > 1 for count in counts):
            break
        ending.append(items[0])
    return ending[::-1]
