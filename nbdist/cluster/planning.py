"""How a set of ranks can form a group: addresses and transport. Pure."""

from collections.abc import Collection, Mapping

from nbdist.errors import NbdistError
from nbdist.machine.firewall import firewall_advice
from nbdist.machine.gloo_rule import gloo_conflict, system_name
from nbdist.protocol.frames import Host
from nbdist.protocol.messages import Seated
from nbdist.protocol.reports import Transport
from nbdist.ranks import name_ranks

_PAIRS_NAMED = 3


def advertised_addresses(
    hosts: Mapping[int, Host], local: Collection[int], gone: Collection[int] = ()
) -> dict[int, str]:
    """Ranks on the notebook's machine take the address by which the other machines reach it."""
    # A machine that is gone may have dialled an address that the notebook has since lost.
    in_order = sorted(hosts, key=lambda rank: (rank in gone, rank))
    dialled = [hosts[rank].dialled for rank in in_order if rank not in local]
    shared = next((address for address in dialled if not _is_loopback(address)), None)
    return {
        rank: shared if shared and (rank in local or _is_loopback(host.address)) else host.address
        for rank, host in hosts.items()
    }


def forgotten(seated: Mapping[int, Seated]) -> list[int]:
    """Ranks that still count on a connection which its other end gave up for a replacement."""
    return [
        rank
        for rank, own in seated.items()
        if any(
            own.known_keys.get(peer) == other.peer.key
            and other.known_keys.get(rank, own.peer.key) != own.peer.key
            for peer, other in seated.items()
        )
    ]


def _is_loopback(address: str) -> bool:
    return address.startswith("127.")


def blocked_pairs(undialled: Mapping[int, list[int]]) -> list[tuple[int, int]]:
    """The ranks that have no connection in either direction, not even through the relay."""
    blocked = {(rank, other) for rank, others in undialled.items() for other in others}
    return sorted((a, b) for a, b in blocked if a < b and (b, a) in blocked)


def check_paths(
    hosts: Mapping[int, Host], seated: Mapping[int, Seated], undialled: Mapping[int, list[int]]
) -> None:
    """Raises unless each pair of ranks can connect in at least one direction."""
    if not (pairs := blocked_pairs(undialled)):
        return

    def name(rank: int) -> str:
        return f"rank {rank} ({hosts[rank].name}, {seated[rank].peer.address})"

    shown = pairs[:_PAIRS_NAMED]
    lines = [f"{name(a)} and {name(b)} cannot reach each other." for a, b in shown]
    if len(pairs) > len(shown):
        lines.append(f"Nor can {len(pairs) - len(shown)} more pairs.")
    lines.append("A firewall is the usual cause; a guest Wi-Fi network is another.")
    lines += dict.fromkeys(
        f"On {host.name}: {firewall_advice(host.system, host.python)}"
        for host in (hosts[rank] for pair in shown for rank in pair)
    )
    raise NbdistError("\n".join(lines))


def choose_transport(
    backend: str,
    plain: bool,
    hosts: Mapping[int, Host],
    seated: Mapping[int, Seated],
    undialled: Mapping[int, list[int]],
) -> tuple[Transport, str]:
    """The transport and, if it is a fallback, the reason."""
    if backend == "zmq":
        return "zmq", ""
    if backend == "nccl":
        _check_nccl(hosts, seated)
        return "nccl", ""
    if not (obstacle := _obstacle_to_gloo(hosts, seated, undialled)):
        return "gloo", ""
    return fall_back(backend, plain, obstacle)


def fall_back(backend: str, plain: bool, obstacle: str) -> tuple[Transport, str]:
    if backend == "auto" and not plain:
        return "zmq", obstacle
    flag = "--backend nccl" if backend == "nccl" else "--plain" if plain else "--backend gloo"
    raise NbdistError(f"The group cannot form: {obstacle}. Drop {flag} to use the zmq transport.")


def _obstacle_to_gloo(
    hosts: Mapping[int, Host], seated: Mapping[int, Seated], undialled: Mapping[int, list[int]]
) -> str:
    systems = [host.system for host in hosts.values()]
    if conflict := gloo_conflict(systems, [facts.torch for facts in seated.values()]):
        return f"Gloo cannot join {conflict}"
    for rank, facts in sorted(seated.items()):
        if facts.gloo_problem:
            return (
                f"Gloo does not start with torch {facts.torch} on rank {rank} "
                f"({hosts[rank].name}): {' '.join(facts.gloo_problem.split()).rstrip('.')}"
            )
    for rank, others in sorted(undialled.items()):
        if others:
            return (
                f"Gloo connects both ways, and rank {rank} ({hosts[rank].name}) cannot dial "
                f"{name_ranks(others)} ({hosts[others[0]].name})"
            )
    return ""


def _check_nccl(hosts: Mapping[int, Host], seated: Mapping[int, Seated]) -> None:
    taken: set[tuple[str, str]] = set()
    for rank, facts in sorted(seated.items()):
        card = facts.peer.address, facts.device
        if hosts[rank].system != "Linux":
            problem = f"runs {system_name(hosts[rank].system)}"
        elif not facts.device.startswith("cuda"):
            problem = "has no GPU"
        elif not facts.has_nccl:
            problem = "has a torch without NCCL"
        elif card in taken:
            problem = "shares its GPU with another rank"
        else:
            taken.add(card)
            continue
        raise NbdistError(
            f"NCCL needs Linux or WSL2 and a GPU for each rank, but rank {rank} "
            f"({hosts[rank].name}) {problem}: drop --backend nccl."
        )
