"""What `%dist_init` and `%dist_remove` may do to a live cluster, and how that is told. Pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nbdist.cluster.membership import Membership
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.ranks import format_ranks, group_equal, name_ranks, name_with_hosts
from nbdist.wording import counted


def reconciled(current: Settings, wanted: Settings, is_listening: bool) -> Settings:
    """The settings after a resize. Raises if more would change than the numbers and `env`."""
    if "CUDA_VISIBLE_DEVICES" not in map(str.upper, changed_variables(current, wanted)):
        wanted = replace(wanted, env=current.env | wanted.env)
        current = replace(current, env=wanted.env)
    if is_listening and not wanted.remote:
        wanted = replace(wanted, address=current.address, port=current.port)
    if not is_listening:
        current = replace(current, address=wanted.address, port=wanted.port)
    if not (current.local and wanted.local) or _begin_alike(current.gpus, wanted.gpus):
        current = replace(current, gpus=wanted.gpus)
    if replace(current, local=wanted.local, remote=wanted.remote) != wanted:
        raise NbdistError(
            "A cluster with other settings is running, and is kept. Only -n and --remote can "
            "change, and any --env but CUDA_VISIBLE_DEVICES: repeat its other flags, or run "
            "%dist_shutdown first, which discards the ranks' variables."
        )
    return wanted


def changed_variables(current: Settings, wanted: Settings) -> dict[str, str]:
    return {name: value for name, value in wanted.env.items() if current.env.get(name) != value}


def _begin_alike(first: Sequence[int] | None, second: Sequence[int] | None) -> bool:
    return bool(first and second and all(a == b for a, b in zip(first, second, strict=False)))


def ranks_to_drop(membership: Membership, local: int, remote: int) -> list[int]:
    """Those that smaller numbers leave no doubt about. They are never live ones."""
    own = membership.local_ranks
    others = [rank for rank in range(membership.size) if rank not in own]
    dropped: list[int] = []
    for ranks, wanted in ((own, local), (others, remote)):
        if (excess := len(ranks) - wanted) <= 0:
            continue
        gone = membership.ranks_in("gone", among=ranks)
        ended = [rank for rank in gone if membership.member_of(rank).left]
        if excess != len(gone) and excess > len(ended):
            example = [*(rank for rank in ranks if rank not in gone), *gone][-excess:]
            raise NbdistError(
                f"That would end {counted(excess, 'rank')} that may hold variables, so the cluster "
                f"is kept as it is. Choose with %dist_remove, as in "
                f"`%dist_remove {format_ranks(example)}`."
            )
        dropped += (gone if excess == len(gone) else ended)[-excess:]
    return sorted(dropped)


def check_can_resize(membership: Membership, leaving: Collection[int] = ()) -> None:
    if len(leaving) == membership.size:
        raise NbdistError("That would leave no rank: %dist_shutdown ends the whole cluster.")
    cells = {rank: it.cell for rank, it in enumerate(membership.seats) if rank not in leaving}
    if busy := {rank: cell.number for rank, cell in cells.items() if cell}:
        raise NbdistError(
            f"{name_with_hosts(busy, membership.host_names)}: still busy with cell "
            f"{min(busy.values())}, so the cluster cannot change its size. %dist_wait follows the "
            "cell, and %dist_interrupt stops it."
        )


def describe_removal(before: Membership, removed: Collection[int]) -> str:
    staying = [rank for rank in range(before.size) if rank not in removed]
    lines = [
        f"Removed {name_with_hosts(removed, before.host_names)}. The cluster has "
        f"{counted(len(staying), 'rank')}, with the variables kept."
    ]
    if moved := {old: new for new, old in enumerate(staying) if old != new}:
        lines.append(f"What was {name_ranks(moved)} is {name_ranks(moved.values())} from here on.")
    return "\n".join(lines)


def describe_empty(ranks: Collection[int], remedy: str) -> str:
    return f"No variables yet on {name_ranks(ranks)}{remedy and ': '}{remedy}."


def describe_outdated(names: Mapping[int, Sequence[str]]) -> list[str]:
    listed = {rank: ", ".join(f"`{it}`" for it in each) for rank, each in names.items()}
    return [
        f"Made for the cluster as it was, and unusable until made again on {name_ranks(ranks)}: "
        f"{text}."
        for ranks, text in group_equal(listed)
        if text
    ]
