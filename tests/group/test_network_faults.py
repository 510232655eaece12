"""Ranks at addresses of their own, on Linux and under Wine, whose connections break."""

import shutil
import subprocess
import sys

import msgspec
import pytest

from nbdist.features.relay.server import RelayServer
from nbdist.protocol.reports import Peer
from tests.group.harness import Ranks, ending
from tests.group.relay import Relay
from tests.group.test_healing import CUT_SHORT
from tests.support.namespaces import network
from tests.support.requirements import require
from tests.support.waiting import START_SECONDS, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses"),
]

ALL_CONNECTIONS = """
    import psutil
    result = [(it.laddr, it.raddr) for it in psutil.Process().net_connections("tcp") if it.raddr]
"""
# More bytes than its peer has room for are the sure way to make Gloo's I/O thread throw.
CRASHING = """
    from unittest import mock
    from nbdist.group.movers import gloo_mover
    whole = gloo_mover.as_tensor
    short = lambda *arguments: whole(*arguments)[: -1000 if rank == 1 else None]
    x = torch.ones(10**5)
    with mock.patch.object(gloo_mover, "as_tensor", short):
        dist.all_reduce(x)
    result = x.unique().tolist()
"""
SCRIPT = """
import time, torch, torch.distributed as dist, nbdist
nbdist.init_process_group()
print("joined", flush=True)
time.sleep(600 * dist.get_rank())
dist.all_reduce(torch.ones(10**5))
"""


@pytest.fixture(params=["rank_pool", "windows_pool"])
def pool(request):
    return request.getfixturevalue(request.param)


def gloo_resetter(ranks):
    """A function that aborts the ranks' connections to each other, except those of the mesh."""
    require(shutil.which("ss"), "needs iproute2")
    mesh_ports = {peer["port"] for peer in ranks.peers}
    chosen = [
        ends
        for ends in ranks.run(ALL_CONNECTIONS, [1])[0]
        if not mesh_ports & {port for _, port in ends}
        and not all(address.endswith("127.0.0.1") for address, _ in ends)  # The store's, if IPv6.
    ]
    assert chosen

    def reset():
        for (address, port), (other, other_port) in chosen:
            ends = f"src {address}:{port} and dst {other}:{other_port}"
            assert subprocess.check_output(["ss", "-tKH", ends])

    return reset


def test_a_transfer_whose_gloo_connection_is_reset_is_done_again(pool):
    ranks = Ranks(pool.take(2), "gloo", apart=True)
    reset = gloo_resetter(ranks)
    running = ranks.start(CUT_SHORT + "    result = x.unique().tolist()")
    ranks.wait_until_moving(0)

    reset()
    ranks[1].call("define", "go")

    assert [(end.traceback, end.result) for end in map(ending, running)] == [("", [2])] * 2
    assert ranks.sums_are_right()


@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_outlives_an_error_on_gloos_own_thread(rank_pool, size):
    ranks = Ranks(rank_pool.take(size), "gloo", apart=True)

    assert ranks.run(CRASHING) == [[size]] * size
    assert ranks.sums_are_right()


def test_ranks_that_are_refused_meet_at_the_relay_and_are_taken_back(pool):
    ways, joined = [], []

    def reroute(rank, peer):
        if peer["rank"] == rank:
            return peer
        ways.append(Relay(peer["port"], peer["address"]))
        return {**peer, "address": "127.0.0.1", "port": ways[-1].port}

    ranks = Ranks(pool.take(2), "gloo", reroute=reroute, apart=True)
    exchange = RelayServer("127.0.0.1", lambda *pair: joined.append(pair))
    try:
        for way in ways:
            way.close()
        wait_for(lambda: ranks.everywhere("lost_peers") == [[1], [0]], "the refusals")
        peers = msgspec.convert(ranks.peers, list[Peer])
        for rank in (0, 1):
            ticket = ("127.0.0.1", exchange.port, exchange.issue(peers[rank], peers[1 - rank]))
            ranks.run(
                "from nbdist.protocol.reports import RelayTicket\n"
                f"world.mesh.relay_with(lambda _: RelayTicket{ticket})",
                [rank],
            )

        wait_for(lambda: ranks.everywhere("lost_peers") == [[], []], "the way through the relay")

        assert ranks.sums_are_right()
        assert len(joined) == 1
    finally:
        exchange.close()


def test_a_script_names_a_killed_rank_whose_firewall_sends_no_resets():
    with network(2) as hosts:
        hosts[1].send_no_resets()
        shared = "env", "WORLD_SIZE=2", f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500"
        survivor, killed = (
            subprocess.Popen(
                host.command([*shared, f"RANK={rank}", sys.executable, "-c", SCRIPT]),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank, host in enumerate(hosts)
        )
        assert "joined\n" in killed.stdout

        killed.kill()

        killed.communicate()
        assert "rank 1 (host1) has died" in survivor.communicate(timeout=START_SECONDS)[0]
