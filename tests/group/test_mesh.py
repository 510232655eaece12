"""The connections between ranks: who gets in, and what happens when they break."""

import contextlib
import socket
import threading

import msgspec
import pytest

from nbdist.errors import CollectiveError
from nbdist.group.rules.messages import StoreValue
from nbdist.group.transport.mesh import Mesh
from tests.group.harness import Ranks, ending
from tests.group.relay import Relay
from tests.support.waiting import wait_for

SUMS = """
    for step in range(30):
        x = torch.full((300_000 if step % 3 else 2,), float(step + rank))
        dist.all_reduce(x)
        assert x.unique().tolist() == [2 * step + 1]
        started = True
"""


@pytest.fixture
def relayed(rank_pool):
    """Two ranks on the zmq transport, and the relays through which they reach each other."""
    relays = {}

    def reroute(rank, peer):
        if rank not in relays and peer["rank"] != rank:
            relays[rank] = Relay(peer["port"])
        return peer if peer["rank"] == rank else {**peer, "port": relays[rank].port}

    yield Ranks(rank_pool.take(2), "zmq", reroute=reroute), relays.values()
    for relay in relays.values():
        relay.close()


@pytest.fixture
def meshes():
    with contextlib.ExitStack() as stack:

        def make(rank):
            mesh = Mesh(rank, "pc", "127.0.0.1")
            mesh.heard = []
            mesh.on_message = lambda rank, message: mesh.heard.append(message.value)
            mesh.on_lost = mesh.on_found = lambda rank: None
            mesh.on_tick = lambda: None
            mesh.start()
            stack.callback(mesh.close)
            return mesh

        yield make


def tell(mesh, peer, words):
    with mesh:
        mesh.add(peer)
        mesh.send(peer.rank, StoreValue(("", 0, 0), "", words))


def test_only_listed_keys_get_in_and_a_late_listing_is_soon_enough(meshes):
    host, stranger, friend = meshes(0), meshes(1), meshes(1)
    tell(stranger, host.peer, b"stranger")
    tell(friend, host.peer, b"friend")
    wait_for(lambda: len(host._authenticator._waiting) >= 2, "both to knock")

    with host:
        host.add(friend.peer)

    wait_for(lambda: host.heard and friend.has_dialled(0), "the friend's message")
    assert host.heard == [b"friend"]
    assert not stranger.has_dialled(0)


def test_a_stranger_who_is_not_zeromq_does_no_harm(meshes):
    host, friend = meshes(0), meshes(1)

    with socket.create_connection(("127.0.0.1", host.peer.port)) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)
        tell(host, friend.peer, b"")
        tell(friend, host.peer, b"friend")

        assert wait_for(lambda: host.heard, "the friend's message") == [b"friend"]


def test_one_direction_is_enough(meshes):
    open_to_all, behind_firewall = meshes(0), meshes(1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        unreachable = msgspec.structs.replace(behind_firewall.peer, port=silent.getsockname()[1])

        tell(open_to_all, unreachable, b"in")
        tell(behind_firewall, open_to_all.peer, b"out")

        wait_for(lambda: open_to_all.heard and behind_firewall.heard, "both messages")
        assert (open_to_all.heard, behind_firewall.heard) == ([b"out"], [b"in"])
        assert not open_to_all.has_dialled(1)


def test_an_address_that_is_not_this_machines_is_refused_plainly():
    before = threading.active_count()

    with pytest.raises(CollectiveError, match="cannot listen on no-such-adapter"):
        Mesh(0, "pc", "no-such-adapter")

    assert threading.active_count() <= before


def test_tensors_are_encrypted_on_the_wire(relayed):
    ranks, relays = relayed

    ranks.run("dist.broadcast(torch.tensor(list(b'secret' * 1000), dtype=torch.uint8), 0)")

    carried = b"".join(relay.carried for relay in relays)
    assert len(carried) > 6000
    assert b"secret" not in carried


def test_sums_stay_right_while_connections_keep_breaking(relayed):
    ranks, relays = relayed
    running = ranks.start(SUMS)
    wait_for(lambda: ranks[0].call("has", "started"), "the first sum")

    for relay in [*relays] * 5:
        wait_for(lambda: relay.connections, "a new connection")  # noqa: B023
        relay.cut()

    assert [ending(future).traceback for future in running] == ["", ""]
    assert ranks.everywhere("lost_peers") == [[], []]


def test_a_partition_is_not_a_deadlock_and_the_cell_goes_on_once_it_heals(relayed):
    ranks, relays = relayed
    for relay in relays:
        relay.flowing.clear()
    running = ranks.start(SUMS)

    wait_for(lambda: ranks.wait_until_blocked(0)["seconds"] > 0.5, "several rounds of probes")
    for relay in relays:
        relay.flowing.set()

    assert [ending(future).traceback for future in running] == ["", ""]


def test_stop_works_during_a_partition(relayed):
    ranks, relays = relayed
    for relay in relays:
        relay.flowing.clear()
    running = ranks.start("dist.all_reduce(torch.full((2,), 100.0))")
    for rank in (0, 1):
        ranks.wait_until_blocked(rank)

    ranks.everywhere("stop")

    assert all(ending(future).error for future in running)
    for relay in relays:
        relay.flowing.set()
    assert ranks.sums_are_right()
