"""Finds ranks that wait for each other in a circle. Pure, and never wrong.

The statuses were taken at different moments. They still prove a deadlock if every rank in a set
is blocked on the set, and each has seen every message that the others had sent it: the first of
them to move again would need a message that only a rank that moved earlier could have sent.
"""

from collections.abc import Mapping

from nbdist.group.rules.messages import Fault, Need, ProbeReply
from nbdist.group.rules.phrases import INTACT, rank_table
from nbdist.ranks import name_ranks


def find_circle(rank: int, statuses: Mapping[int, ProbeReply]) -> set[int]:
    """The deadlocked ranks that `rank` waits for and that wait for it. Empty if there are none."""
    stuck = {other for other, status in statuses.items() if status.needs}
    stuck -= {
        receiver
        for receiver in stuck
        for sender in stuck
        if statuses[sender].sent[receiver] != statuses[receiver].seen[sender]
    }
    gone = {other for other, status in statuses.items() if status.left}
    while free := {
        other
        for other in stuck
        if not all(_is_hopeless(need, stuck, gone) for need in statuses[other].needs)
    }:
        stuck -= free
    if rank not in stuck:
        return set()
    waits_for = {
        other: {needed for need in statuses[other].needs for needed in need.ranks} & stuck
        for other in stuck
    }
    return {other for other in _reach(rank, waits_for) if rank in _reach(other, waits_for)}


def describe_circle(needs: Mapping[int, Need], hosts: Mapping[int, str]) -> Fault:
    rows = {
        rank: (
            f"{need.operation} waits for {'any of ' * need.any_one}{name_ranks(need.ranks)}",
            need.where,
        )
        for rank, need in needs.items()
    }
    return Fault(
        "deadlock",
        f"Deadlock: {name_ranks(needs)} wait for each other.\n{rank_table(rows, hosts)}\n"
        "Order the calls so that each send meets a recv and all ranks reach collectives in the "
        f"same order, or use isend and irecv. {INTACT}",
    )


def _is_hopeless(need: Need, stuck: set[int], gone: set[int]) -> bool:
    return not stuck.isdisjoint(need.ranks) and (
        not need.any_one or (stuck | gone).issuperset(need.ranks)
    )


def _reach(start: int, edges: Mapping[int, set[int]]) -> set[int]:
    reached: set[int] = set()
    frontier = edges[start]
    while frontier:
        reached |= frontier
        frontier = set().union(*(edges[rank] for rank in frontier)) - reached
    return reached
