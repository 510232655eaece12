"""Which ranks work in one folder, and which of them in the laptop's own."""

import socket
from collections.abc import Iterable
from pathlib import Path

from nbdist.cluster.membership import Member, Membership
from nbdist.protocol.text import escaped


def by_working_folder(membership: Membership, ranks: Iterable[int]) -> dict[int, list[int]]:
    """The ranks that share each working folder, by the first of them."""
    by_folder: dict[object, list[int]] = {}
    for rank in ranks:
        host = membership.member_of(rank).host
        by_folder.setdefault((host.name, host.address, host.folder), []).append(rank)
    return {there[0]: there for there in by_folder.values()}


def works_in(member: Member, first_folder: Path) -> bool:
    """Whether its files are the laptop's own, in the folder where `%dist_init` ran."""
    here = map(escaped, (socket.gethostname(), str(first_folder)))
    return member.local or (member.host.name, member.host.folder) == tuple(here)
