import socket

import pytest

from nbdist.errors import NbdistError
from nbdist.machine import addresses
from nbdist.machine.addresses import Adapter, best_first


@pytest.mark.parametrize(
    "real", ["en0", "Wi-Fi", "Ethernet", "enp3s0", "vEthernet (External)", "以太网"]
)
@pytest.mark.parametrize(
    "other",
    [
        Adapter("vEthernet (WSL (Hyper-V firewall))", "172.28.16.1"),
        Adapter("vEthernet (Default Switch)", "172.17.32.1"),
        Adapter("Ethernet 2", "192.168.56.1"),
        Adapter("Local Area Connection* 2", "192.168.137.1"),
        Adapter("VMware Network Adapter VMnet8", "192.168.220.1"),
        Adapter("Ethernet 3", "169.254.10.7"),
        Adapter("Tailscale", "100.101.102.103"),
        Adapter("utun4", "10.8.0.2"),
        Adapter("bridge100", "192.168.64.1"),
        Adapter("docker0", "172.17.0.1"),
        Adapter("wg0", "10.9.0.2"),
        Adapter("lo", "127.0.0.1"),
    ],
    ids=lambda adapter: adapter.name,
)
def test_a_real_adapter_comes_before_vpns_and_virtual_ones(real, other):
    lan = Adapter(real, "192.168.1.20")

    assert best_first([other, lan]) == [lan, other]


def test_a_vpn_comes_before_an_adapter_that_only_leads_to_containers():
    docker, vpn = Adapter("docker0", "172.17.0.1"), Adapter("tun0", "10.8.0.2")

    assert best_first([docker, vpn]) == [vpn, docker]


def test_lan_addresses_are_ours_and_never_loopback():
    for address in addresses.lan_addresses():
        assert not address.startswith("127.")
        assert addresses.interface_address(address) == address


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("192.168.1.20", ("192.168.1.20", 12356)),
        (" 192.168.1.20:80 ", ("192.168.1.20", 80)),
        ("LocalHost:65535", ("127.0.0.1", 65535)),
    ],
)
def test_an_endpoint_may_leave_out_its_port(text, endpoint):
    assert addresses.parse_endpoint(text, 12356) == endpoint


@pytest.mark.parametrize(
    "text",
    [
        *("", "my-mac.local", "192.168.1", "192.168.1.256", "::1", "0.0.0.0", "255.255.255.255"),
        *("tcp://192.168.1.20", "192.168.1.20:", "192.168.1.20:0", "192.168.1.20:65536"),
        "192.168.1.20:²",
    ],
)
def test_a_bad_endpoint_gets_one_sentence_that_says_what_to_write(text):
    with pytest.raises(NbdistError, match=r"^[^\n]*: write [^\n]*\.$"):
        addresses.parse_endpoint(text, 12356)


def test_loopback_is_reached_from_loopback():
    assert addresses.address_towards("localhost") == "127.0.0.1"


def test_an_adapter_is_found_by_its_name_in_any_case():
    loopback = next(each for each in addresses.adapters() if each.address == "127.0.0.1")

    assert addresses.interface_address(loopback.name.upper()) == "127.0.0.1"


def test_an_unknown_adapter_gets_the_choices():
    with pytest.raises(NbdistError, match=r"'Wi-Fi 9' is not .* choose from .*127\.0\.0\.1"):
        addresses.interface_address("Wi-Fi 9")


def test_a_free_port_can_be_listened_on():
    port = addresses.free_port("127.0.0.1")

    with socket.create_server(("127.0.0.1", port)) as listener:
        assert listener.getsockname()[1] == port
