"""Sets of ranks, as users type and read them."""

import re
from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

from nbdist.errors import NbdistError
from nbdist.wording import first_few

T = TypeVar("T", bound=Hashable)
RankSpec = str | int | Iterable[int] | None

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def parse_ranks(spec: RankSpec, world_size: int) -> list[int]:
    """The sorted ranks that `spec` names: None, "all", 0, "0,2-3", "[0, 1]" or [0, 1]."""
    if spec is None or (isinstance(spec, str) and spec.strip().lower() == "all"):
        return list(range(world_size))
    if isinstance(spec, int):
        spec = [spec]
    spans = _parse_spans(spec) if isinstance(spec, str) else [(rank, rank) for rank in spec]
    if not spans:
        raise NbdistError("No rank was named: write all, 0, 0,2-3 or [0, 1].")
    for bound in (bound for span in spans for bound in span):
        if not isinstance(bound, int) or not 0 <= bound < world_size:
            raise NbdistError(
                f"There is no rank {bound!r}: choose from this cluster's "
                f"{name_ranks(range(world_size))}."
            )
    return sorted({rank for first, last in spans for rank in range(first, last + 1)})


def _parse_spans(text: str) -> list[tuple[int, int]]:
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()"):
        inner = inner[1:-1]
    spans = []
    for part in re.sub(r"\s*-\s*", "-", inner).replace(",", " ").split():
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise NbdistError(f"{text!r} does not name ranks: write all, 0, 0,2-3 or [0, 1].")
        spans.append((int(match[1]), int(match[2] or match[1])))
    return spans


def format_ranks(ranks: Iterable[int]) -> str:
    """The short form that `parse_ranks` reads: "0,2-3"."""
    numbered = enumerate(sorted(set(ranks)))
    runs = [[rank for _, rank in run] for _, run in groupby(numbered, lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def group_equal(values: Mapping[int, T]) -> list[tuple[list[int], T]]:
    """Each distinct value with the ranks that have it, in rank order."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return [(ranks, value) for value, ranks in groups.items()]


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks for a sentence or a label: "rank 1" or "ranks 0,2-3"."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {format_ranks(distinct)}"


def name_with_hosts(ranks: Iterable[int], hosts: Mapping[int, str]) -> str:
    """For example "rank 1 (lab-pc)"."""
    ordered = sorted(ranks)
    names = list(dict.fromkeys(hosts[rank] for rank in ordered if rank in hosts))
    return name_ranks(ordered) + (f" ({first_few(names)})" if names else "")
