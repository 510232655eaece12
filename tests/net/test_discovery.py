"""Decisions only: tests/net/test_home_network.py sends the multicast, inside namespaces."""

from types import SimpleNamespace

import pytest

from nbdist.cli import main
from nbdist.machine.addresses import parse_endpoint
from nbdist.net import discovery


@pytest.mark.parametrize(
    ("listening_on", "announced"),
    [
        ("127.0.0.1", []),
        ("192.0.2.7", ["192.0.2.7"]),
        ("0.0.0.0", ["192.0.2.7", "198.51.100.1"]),
    ],
)
def test_only_addresses_that_are_listened_on_are_announced(monkeypatch, listening_on, announced):
    monkeypatch.setattr(discovery, "lan_addresses", lambda: ["192.0.2.7", "198.51.100.1"])

    assert discovery.Announcer(listening_on, 12356, b"key").addresses == announced


def test_an_address_on_our_subnet_is_tried_before_a_vpns_and_dockers():
    theirs = ["172.17.0.1", "10.8.0.2", "192.168.1.20"]

    assert discovery.nearest_first(theirs, ["192.168.1.31", "172.17.0.1"]) == theirs[::-1]


def test_an_announced_address_is_dialled_only_if_it_is_on_one_of_our_subnets(monkeypatch):
    adapters = {
        "lo": [SimpleNamespace(address="127.0.0.1", netmask="255.0.0.0")],
        "Wi-Fi": [SimpleNamespace(address="192.168.4.31", netmask="255.255.252.0")],
    }
    monkeypatch.setattr(discovery.psutil, "net_if_addrs", lambda: adapters)
    monkeypatch.setattr(discovery, "lan_addresses", lambda: ["192.168.4.31"])
    theirs = ["127.0.0.1", "10.8.0.2", "192.168.7.20", "198.51.100.1"]

    assert discovery.on_our_subnets(theirs) == ["192.168.7.20"]


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [("Bobs-Mac.local", ("Bobs-Mac.local", 12356)), (" mac.local.:80", ("mac.local", 80))],
)
def test_a_local_name_is_an_endpoint(text, endpoint):
    assert parse_endpoint(text, 12356, names=True) == endpoint


def test_the_tests_run_with_mdns_off_so_a_worker_needs_an_address(capsys):
    assert not discovery.is_on()
    assert main(["worker"]) == 1
    assert "give the address" in capsys.readouterr().err
