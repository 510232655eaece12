"""Who may join, and with which ranks. Machines that hold variables come first. Pure."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

from nbdist.protocol.frames import Hello
from nbdist.ranks import name_ranks, name_with_hosts

K = TypeVar("K", bound=Hashable)


def claimed(hello: Hello) -> range:
    if hello.first_rank is None:
        return range(0)
    return range(hello.first_rank, hello.first_rank + hello.procs)


def held_ranks(hello: Hello) -> tuple[int, ...]:
    """The ranks that a machine had, if any of them may hold variables."""
    return hello.held.ranks if hello.held and hello.held.used else ()


def refusals(vacant: Collection[int], applicants: Mapping[K, Hello]) -> dict[K, str]:
    """Those that must leave the queue, and why. Among equals, the first to come stays."""
    queued: list[Hello] = []
    reasons = {}
    for name, hello in sorted(applicants.items(), key=lambda it: _precedence(it[1])):
        if reason := refusal(vacant, queued, hello):
            reasons[name] = reason
        else:
            queued.append(hello)
    return reasons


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
        kept = set(held_ranks(other))
        if wanted & kept and kept <= set(vacant) and not held_ranks(hello):
            return (
                f"{other.host.name} holds the variables of {name_ranks(wanted & kept)}: "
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
    for name in sorted(in_order, key=lambda name: _precedence(queued[name])):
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


def take_over(empty: Collection[int], hello: Hello) -> list[int]:
    """The ranks that a latecomer takes from machines with no variables: its own, if it can."""
    held = held_ranks(hello)
    if not held or len(empty) < hello.procs:
        return []
    return sorted(sorted(empty, key=lambda rank: (rank not in held, -rank))[: hello.procs])


def describe_take_over(hello: Hello, ranks: Collection[int], hosts: Mapping[int, str]) -> str:
    return (
        f"{hello.host.name} came back with its variables, and took the place of "
        f"{name_with_hosts(ranks, hosts)}, where there were none."
    )


def describe_left_out(hello: Hello) -> str:
    return (
        f"{hello.host.name} still holds the variables of what was {name_ranks(held_ranks(hello))}, "
        f"but has no seat. To bring them in, run %dist_init again with --remote larger by "
        f"{hello.procs}."
    )


def _precedence(hello: Hello) -> tuple[bool, int]:
    # A machine that was removed while it was away holds variables too, but older ones.
    return (False, -hello.held.last_cell) if hello.held and hello.held.used else (True, 0)


def _sort_key(hello: Hello) -> tuple[str, ...]:
    # Padding the numbers puts pc2 before pc10.
    parts = hello.host.name.lower(), hello.host.address, hello.host.folder
    return tuple(re.sub(r"[0-9]+", lambda number: number[0].zfill(12), part) for part in parts)
