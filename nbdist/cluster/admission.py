"""Who may join, and with which ranks. Pure."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

from nbdist.protocol.frames import Hello
from nbdist.ranks import name_ranks

K = TypeVar("K", bound=Hashable)


def claimed(hello: Hello) -> range:
    if hello.first_rank is None:
        return range(0)
    return range(hello.first_rank, hello.first_rank + hello.procs)


def refusal(vacant: Collection[int], queued: Collection[Hello], hello: Hello) -> str:
    """Why this machine cannot queue behind the others for the vacant ranks, or ""."""
    room = len(vacant) - sum(other.procs for other in queued)
    if room <= 0:
        return (
            "The cluster is full. To add this machine, run %dist_init again "
            "with a larger --remote in the notebook."
        )
    if hello.procs > room:
        return (
            f"This machine offers {hello.procs} ranks, but the notebook has room for {room}: "
            f"add --procs {room} here, or use a larger --remote there."
        )
    wanted = set(claimed(hello))
    if not wanted <= set(vacant):
        return (
            f"This machine asks for {name_ranks(wanted)}, but the notebook is waiting for "
            f"{name_ranks(vacant)}: change --rank, or leave it out."
        )
    for other in queued:
        if taken := wanted.intersection(claimed(other)):
            return (
                f"{other.host.name} has already claimed {name_ranks(taken)}: "
                "change --rank, or leave it out."
            )
    return ""


def fills(vacant: Collection[int], queued: Collection[Hello]) -> bool:
    """A machine that has come back meanwhile may have left less room than the queue needs."""
    claims = {rank for hello in queued for rank in claimed(hello)}
    return sum(hello.procs for hello in queued) == len(vacant) and claims <= set(vacant)


def assign(vacant: Collection[int], queued: Mapping[K, Hello]) -> dict[K, tuple[int, ...]]:
    """Claims first, then the ranks that a machine had before, then by host name."""
    seats = {name: tuple(claimed(hello)) for name, hello in queued.items() if claimed(hello)}
    free = set(vacant).difference(*seats.values())
    in_order = sorted(queued, key=lambda name: _sort_key(queued[name]))
    for name in in_order:
        held = queued[name].held
        if name not in seats and held and len(held.ranks) == queued[name].procs:  # noqa: SIM102
            if free.issuperset(held.ranks):
                seats[name] = held.ranks
                free.difference_update(held.ranks)
    remaining = iter(sorted(free))
    for name in in_order:
        if name not in seats:
            seats[name] = tuple(next(remaining) for _ in range(queued[name].procs))
    return seats


def _sort_key(hello: Hello) -> tuple[str, ...]:
    # Padding the numbers puts pc2 before pc10.
    parts = hello.host.name.lower(), hello.host.address, hello.host.folder
    return tuple(re.sub(r"[0-9]+", lambda number: number[0].zfill(12), part) for part in parts)
