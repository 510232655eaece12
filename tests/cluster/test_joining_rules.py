import json
import os
import random

import pytest
import torch

from nbdist import NbdistError
from nbdist.agent import offer
from nbdist.agent.rank_process import split_markers
from nbdist.cluster import planning
from nbdist.cluster.admission import assign, claimed, refusal
from nbdist.machine import torch_build
from nbdist.machine.folders import config_folder
from nbdist.machine.gpus import Gpu
from nbdist.net import keys
from nbdist.protocol.frames import Held, Hello, Host
from nbdist.protocol.messages import Seated
from nbdist.protocol.reports import Peer
from nbdist.rank import devices


def host(name="pc", system="Windows", address="192.0.2.2", dialled="192.0.2.1"):
    return Host(name, system, r"C:\Python\python.exe", "work", address, dialled)


def hello(name, procs=1, first_rank=None, had=None):
    return Hello(host(name), procs, first_rank, Held(had, (), 0, {}) if had else None)


def seated(rank, torch="2.13.0+cu126", gloo_problem="", device="cuda:0"):
    peer = Peer(rank, "pc", f"192.0.2.{rank}", 1, b"")
    return Seated(peer, "3.11.0", torch, device, "", gloo_problem, True, "", 1, None)


def test_ranks_follow_host_names_as_people_count():
    queued = {name: hello(name) for name in ("pc10", "PC2", "attic")}

    assert assign({1, 2, 3}, queued) == {"attic": (1,), "PC2": (2,), "pc10": (3,)}


def test_a_claim_comes_first_and_then_the_ranks_a_machine_had():
    queued = {"a": hello("a"), "b": hello("b", had=(0,)), "c": hello("c", first_rank=1)}

    assert assign({0, 1, 2}, queued) == {"c": (1,), "b": (0,), "a": (2,)}


@pytest.mark.parametrize(
    ("newcomer", "reason"),
    [
        (hello("b", procs=2), "add --procs 1"),
        (hello("b", first_rank=0), "a has already claimed rank 0"),
        (hello("b", first_rank=5), "waiting for ranks 0-1"),
    ],
)
def test_a_machine_that_does_not_fit_is_told_why(newcomer, reason):
    assert reason in refusal({0, 1}, [hello("a", first_rank=0)], newcomer)


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_arrivals_and_departures_fills_each_seat_once(seed):
    dice, vacant, queued = random.Random(seed), set(range(2, 10)), {}
    while sum(each.procs for each in queued.values()) < len(vacant):
        name = f"pc{dice.randrange(12)}"
        queued.pop(name, None)
        had = tuple(dice.sample(range(12), 2))
        newcomer = hello(name, dice.randint(1, 3), dice.choice([None, dice.randrange(12)]), had)
        if dice.random() < 0.9 and not refusal(vacant, queued.values(), newcomer):
            queued[name] = newcomer

    seats = assign(vacant, queued)

    assert sorted(rank for ranks in seats.values() for rank in ranks) == sorted(vacant)
    for name, each in queued.items():
        assert len(seats[name]) == each.procs
        assert set(claimed(each)) <= set(seats[name])


def test_a_local_rank_advertises_the_address_that_the_pcs_dialled():
    hosts = {0: host(address="127.0.0.1", dialled="127.0.0.1"), 1: host()}

    assert planning.advertised_addresses(hosts, local=[0]) == {0: "192.0.2.1", 1: "192.0.2.2"}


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


def test_there_is_a_rank_for_each_card_and_more_ranks_share_them(monkeypatch):
    monkeypatch.setattr(offer, "gpus", lambda: [Gpu(i, "RTX 2080", 0, 0, 0) for i in range(2)])

    assert offer.assign_gpus(None, None, "auto") == (0, 1)
    assert offer.assign_gpus(3, None, "auto") == (0, 1, 0)
    assert offer.assign_gpus(None, [1], "auto") == (1,)
    assert offer.assign_gpus(None, None, "cpu") == (None,)


def test_a_card_that_torch_cannot_use_gets_a_warning_with_the_install_command(monkeypatch):
    monkeypatch.setattr(torch_build, "gpus", lambda: [Gpu(0, "RTX 2080", 0, 0, 0)])
    if torch.version.cuda:
        pytest.skip("needs a torch that was built without CUDA")

    device, _, warning = devices.choose_device("auto", 0)

    assert device.type == "cpu"
    assert "RTX 2080 is not used" in warning
    assert "pip install" in warning
    with pytest.raises(NbdistError, match="pip install"):
        devices.choose_device("cuda", 0)


@pytest.mark.parametrize("cut", range(14))
def test_an_end_marker_is_found_wherever_a_read_splits_it(cut):
    marker, data = b"\0mark\1", b"ab\0c\0mark\1def"

    first, count, held = split_markers(data[:cut], marker)
    second, more, held = split_markers(held + data[cut:], marker)

    assert (first + second, count + more, held) == (b"ab\0cdef", 1, b"")


def test_keys_are_kept_with_a_version_and_for_the_user_alone():
    identity = keys.identity()
    path = config_folder() / "identity.json"

    assert keys.identity() == identity
    assert json.loads(path.read_text())["version"] == 1
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0


def test_pairings_in_the_first_format_still_open():
    secret, public = (
        "JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6",
        "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7",
    )
    stored = {
        "identity.json": {"version": 1, "secret": secret},
        f"notebooks/{public.encode().hex()}.json": {
            "version": 1,
            "key": public,
            "address": "192.0.2.1",
        },
        f"workers/{public.encode().hex()}.json": {"version": 1, "host": "pc"},
    }
    for name, record in stored.items():
        (config_folder() / name).parent.mkdir(parents=True, exist_ok=True)
        (config_folder() / name).write_text(json.dumps(record))

    assert keys.identity().public == public.encode()
    assert keys.notebook_keys("192.0.2.99") == [public.encode()]
    assert keys.knows_worker(public.encode())


@pytest.mark.parametrize(
    ("stored", "advice"),
    [("{", "delete it"), ('{"version": 2}', "newer nbdist"), ('{"secret": "x"}', "delete it")],
)
def test_an_unreadable_key_file_is_named_and_left_alone(stored, advice):
    path = config_folder() / "identity.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(stored)

    with pytest.raises(NbdistError, match=advice):
        keys.identity()
    assert path.read_text() == stored
