import pytest
from msgspec.structs import replace

from nbdist import NbdistError
from nbdist.cluster import planning
from nbdist.protocol.messages import Seated
from nbdist.protocol.reports import Peer
from tests.support.hosts import host


def seated(rank, torch="2.13.0+cu126", gloo_problem="", device="cuda:0"):
    peer = Peer(rank, "pc", f"192.0.2.{rank}", 1, b"")
    return Seated(peer, torch, device, "", gloo_problem, True, "", 1, None)


def test_only_a_rank_that_was_replaced_meanwhile_starts_its_connections_afresh():
    def knowing(rank, keys):
        peer = Peer(rank, "pc", "192.0.2.1", 1, keys[rank])
        return replace(seated(rank), peer=peer, known_keys=keys)

    stayed = knowing(0, {0: b"a", 1: b"stand-in"})

    assert planning.forgotten({0: stayed, 1: knowing(1, {0: b"a", 1: b"back"})}) == [1]
    assert planning.forgotten({0: stayed, 1: knowing(1, {0: b"a", 1: b"stand-in"})}) == []
    assert planning.forgotten({0: stayed, 1: knowing(1, {1: b"new"})}) == []


def test_a_local_rank_advertises_the_address_that_the_pcs_dialled():
    hosts = {0: host(address="127.0.0.1", dialled="127.0.0.1"), 1: host()}

    assert planning.advertised_addresses(hosts, local=[0]) == {0: "192.0.2.1", 1: "192.0.2.2"}


def test_a_pc_that_is_gone_does_not_hold_local_ranks_to_the_laptops_old_address():
    hosts = {0: host(address="127.0.0.1"), 1: host(), 2: host(dialled="192.0.2.9")}

    assert planning.advertised_addresses(hosts, local=[0], gone=[1])[0] == "192.0.2.9"


@pytest.mark.parametrize(
    ("system", "facts", "undialled", "reason"),
    [
        ("Windows", {}, [], ""),
        ("Windows", {"torch": "2.13.0+cpu"}, [], ""),
        ("Darwin", {}, [], "Gloo cannot join Windows with macOS"),
        ("Windows", {"torch": "2.12.0"}, [], "Gloo cannot join torch 2.12.0 with 2.13.0"),
        ("Windows", {"gloo_problem": "unsupported gloo device"}, [], "unsupported gloo device"),
        ("Windows", {}, [0], "rank 1 (pc) cannot dial rank 0"),
    ],
)
def test_zmq_is_chosen_only_where_gloo_cannot_form(system, facts, undialled, reason):
    cluster = {0: host(), 1: host(system=system)}, {0: seated(0), 1: seated(1, **facts)}

    transport, why = planning.choose_transport("auto", False, *cluster, {1: undialled})

    assert transport == ("zmq" if reason else "gloo")
    assert reason in why
    if reason:
        with pytest.raises(NbdistError, match="Drop --backend gloo"):
            planning.choose_transport("gloo", False, *cluster, {1: undialled})


@pytest.mark.parametrize(
    ("system", "device", "problem"),
    [("Windows", "cuda:0", "runs Windows"), ("Linux", "cpu", "no GPU")],
)
def test_nccl_is_refused_where_it_cannot_run(system, device, problem):
    with pytest.raises(NbdistError, match=problem):
        planning.choose_transport(
            "nccl", True, {0: host(system=system)}, {0: seated(0, device=device)}, {}
        )
