"""Faults of a real network, made between namespaces."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespaces import network
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]
# Only the network's checks: torch's take long, and are the same on every host.
CHECKS = """
import sys
from nbdist.doctor import network
from nbdist.doctor import way_to_notebook
print(*network.check_adapters(), *way_to_notebook.check_way(sys.argv[1], 12356, None), sep="\\n")
"""
# Keeps a 1 Mbit/s link's queue full. It sends by the clock, as a busy machine oversleeps.
DOWNLOAD = """
import socket, sys, time
sender = socket.socket(type=socket.SOCK_DGRAM)
start = time.monotonic()
for count in range(30_000):
    sender.sendto(bytes(1400), (sys.argv[1], 9))
    time.sleep(max(0, start + count * 0.01 - time.monotonic()))
"""


@pytest.fixture
def hosts():
    """A laptop whose notebook waits for workers, and a PC."""
    with network(2) as (laptop, pc):
        command = laptop.command([sys.executable, "-m", "tests.doctor.doors"])
        with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE) as notebook:
            assert notebook.stdout.readline()
            yield laptop, pc
            notebook.kill()


def doctor(host, address):
    return subprocess.check_output(host.command([sys.executable, "-c", CHECKS, address]), text=True)


def on(host, *command):
    subprocess.check_call(host.command(command))


def test_a_healthy_way_names_the_adapter_that_leads_there(hosts):
    laptop, pc = hosts
    pc.add_dead_end()

    report = doctor(pc, laptop.address)

    assert "FAILED" not in report
    assert f"From {pc.address}" in report
    assert "export GLOO_SOCKET_IFNAME=eth0" in report


def test_a_firewall_is_filtered_and_gets_each_system_s_rule(hosts):
    laptop, pc = hosts
    laptop.block_incoming()

    report = doctor(pc, laptop.address)

    assert f"FAILED Notebook   {laptop.address}:12356 is filtered" in report
    assert "socketfilterfw --unblockapp" in report
    assert f"-RemoteAddress {pc.address} -LocalPort 12356-12393" in report
    assert f"from {pc.address} to any port 12356:12393" in report


def test_a_firewall_opened_for_the_printed_port_alone_is_found(hosts):
    laptop, pc = hosts
    rule = "chain drops { type filter hook input priority 0; tcp dport 12357 drop; };"
    on(laptop, "nft", f"table ip half_open {{ {rule} }}")

    assert f"FAILED Notebook   {laptop.address}:12357 is filtered" in doctor(pc, laptop.address)


def test_a_machine_that_is_off_is_unreachable(hosts):
    laptop, pc = hosts
    on(laptop, "ip", "link", "set", "eth0", "down")

    assert f"{laptop.address}:12356 is unreachable" in doctor(pc, laptop.address)


def test_an_unplugged_machine_has_no_adapter_and_no_route(hosts):
    laptop, pc = hosts
    on(pc, "ip", "link", "set", "eth0", "down")

    report = doctor(pc, laptop.address)

    assert "None is up" in report
    assert f"FAILED Route      This machine has no route to {laptop.address}" in report


def test_a_vpn_is_pointed_out(hosts):
    laptop, pc = hosts
    pc.add_dead_end("tun0")

    assert "note   VPN        tun0 is up" in doctor(pc, laptop.address)


def test_a_congested_link_is_slow(hosts):
    laptop, pc = hosts
    pc.shape(1)

    with subprocess.Popen(laptop.command([sys.executable, "-c", DOWNLOAD, pc.address])) as download:
        try:
            assert wait_for(lambda: "slow for a LAN" in doctor(pc, laptop.address), "a delay")
        finally:
            download.kill()
