"""The guarded group for a plain script, started by torchrun or with its variables."""

import atexit
import ipaddress
import os
import socket
import sys
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist

from nbdist.errors import CollectiveError, NbdistError
from nbdist.group.installation import adopt_installed_group
from nbdist.group.movers.gloo import gloo_problem
from nbdist.group.world import World
from nbdist.machine.addresses import address_towards
from nbdist.machine.torch_versions import needs_libuv
from nbdist.protocol.reports import Cell, Peer
from nbdist.ranks import name_ranks

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_USE_DIST_RUN = "Run the script from a notebook with %dist_run, which works without Gloo."


def init_process_group(timeout: timedelta = timedelta(minutes=30)) -> None:
    """Use in place of `torch.distributed.init_process_group("gloo")`.

    Waits up to `timeout` for the other ranks to start. In a cell, or under %dist_run, it adopts
    the cluster's group.
    """
    if adopt_installed_group():
        return
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise NbdistError(
            f"{', '.join(missing)} not set. Start the script with torchrun, or with %dist_run."
        )
    if dist.is_initialized():
        raise NbdistError("torch.distributed is already initialized: leave the other call out.")
    if problem := gloo_problem():
        raise NbdistError(f"{problem}. {_USE_DIST_RUN}")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    master, port = _numeric(os.environ["MASTER_ADDR"]), int(os.environ["MASTER_PORT"])
    store = _open_store(master, port, rank, timeout)
    address = _own_address(store, master, rank, size)
    world = World(rank, size, socket.gethostname(), address, store, torch.device("cpu"))
    try:
        _join(world, store, rank, size)
    except BaseException:
        world.close()
        raise
    world.begin_cell(Cell(id=0, number=0, ranks=tuple(range(size))))
    atexit.register(_leave, world, os.getpid())


def _numeric(host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        raise NbdistError(
            f"MASTER_ADDR is {host!r}, which this machine cannot resolve. Give torchrun "
            "--local-addr with each machine's IP address."
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _open_store(master: str, port: int, rank: int, timeout: timedelta) -> dist.Store:
    agent_hosts_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = dist.TCPStore(
        master,
        port,
        is_master=rank == 0 and not agent_hosts_it,
        timeout=timeout,
        wait_for_workers=False,
        use_libuv=needs_libuv(torch.__version__),
    )
    return dist.PrefixStore(f"nbdist/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _share(store: dist.Store, topic: str, rank: int, size: int, value: bytes) -> list[bytes]:
    store.set(f"{topic}/{rank}", value)  # type: ignore[arg-type]
    return [store.get(f"{topic}/{other}") for other in range(size)]


def _own_address(store: dist.Store, master: str, rank: int, size: int) -> str:
    """The address that leads to the master. On its own machine, the one that the others dialled."""
    dialled = [value.decode() for value in _share(store, "master", rank, size, master.encode())]
    if ipaddress.ip_address(master).is_loopback:
        master = min(dialled, key=lambda address: ipaddress.ip_address(address).is_loopback)
    return address_towards(master)


def _join(world: World, store: dist.Store, rank: int, size: int) -> None:
    published = _share(store, "peer", rank, size, msgspec.msgpack.encode(world.peer))
    peers = [msgspec.msgpack.decode(value, type=Peer) for value in published]
    if unreachable := world.connect(peers, timeout=10):
        raise NbdistError(
            f"Rank {rank} cannot reach {name_ranks(unreachable)} at "
            f"{peers[unreachable[0]].address}. Let Python through that machine's firewall."
        )
    try:
        world.form("gloo", "script")
    except CollectiveError as error:
        raise NbdistError(f"{error}\n{_USE_DIST_RUN}") from None


def _leave(world: World, pid: int) -> None:
    if os.getpid() != pid:  # A forked child.
        return
    raised = hasattr(sys, "last_value")
    report = world.end_cell("raised" if raised else "finished")
    if report.error and not raised:
        print(report.error, file=sys.stderr)
    world.close()
