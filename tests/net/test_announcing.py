"""A notebook is found, or says why not, when its port 5353 is taken or behind a firewall."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from nbdist.machine.firewall import firewall_advice, port_advice
from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.waiting import WINE_SECONDS, wait_for
from tests.support.windows import windows_python_apart

pytestmark = pytest.mark.slow

LOOK = "import json; from nbdist.net.discovery import look; print(json.dumps(look()))"
ANNOUNCE = """
import sys
from nbdist.net.discovery import Announcer
Announcer("0.0.0.0", 12356, b"key").want(True)
sys.stdin.read()
"""
# On Linux, a port that is taken on one address is taken for all. On macOS it is not.
TAKE_ONE_ADDRESS = """
import errno, socket
def bind(self, address, bind=socket.socket.bind):
    if address == ({address!r}, 5353):
        raise OSError(errno.EADDRINUSE, "Address already in use")
    bind(self, address)
socket.socket.bind = bind
"""
TAKE_THE_PORT_FOR_A_WHILE = """
import os, socket, threading, time
taken = socket.socket(type=socket.SOCK_DGRAM)
taken.bind(("", 5353))
def release():
    while not os.path.exists("release"): time.sleep(0.01)
    taken.close()
threading.Thread(target=release, daemon=True).start()
"""


def addresses_seen_from(host):
    announcements = json.loads(subprocess.check_output(host.command([sys.executable, "-c", LOOK])))
    return [addresses for *_, addresses in announcements]


@pytest.fixture
def hosts():
    with network(2) as made:
        yield made


def test_a_port_taken_on_one_address_leaves_the_others_announced(hosts, tmp_path):
    laptop, pc = hosts
    vpn = laptop.add_dead_end()
    with Notebook(tmp_path, host=laptop) as notebook:
        notebook.run(TAKE_ONE_ADDRESS.format(address=vpn))

        waiting = notebook.begin("%dist_init --remote 1")

        waiting.wait_for_text(f"cannot announce itself on {vpn}")
        assert f"itself on {laptop.address}" not in waiting.text
        assert wait_for(lambda: addresses_seen_from(pc), "an announcement") == [[laptop.address]]


def test_a_notebook_says_what_to_type_until_it_can_announce_itself(hosts, tmp_path):
    laptop, pc = hosts
    with Notebook(tmp_path, host=laptop) as notebook:
        notebook.run(TAKE_THE_PORT_FOR_A_WHILE)

        waiting = notebook.begin("%dist_init --remote 1")

        waiting.wait_for_text(f"5353: Address already in use.* put {laptop.address}:12356 after")
        (tmp_path / "release").touch()
        notebook.pump_until(lambda: "cannot announce" not in waiting.text, "the warning to go")
        assert wait_for(lambda: addresses_seen_from(pc), "an announcement") == [[laptop.address]]


@contextmanager
def windows_firewall(host, advice):
    """Drops what arrives, but for the protocols and ports of the advice's Windows rules."""
    accepted = ""
    for rule in re.findall("New-NetFirewallRule.*", advice):
        flags = dict(re.findall(r" -(\w+) (\S+)", rule))
        protocols = flags.get("Protocol", "tcp, udp").lower()
        ports = flags.get("LocalPort", "1-65535")
        accepted += f"meta l4proto {{ {protocols} }} th dport {ports} accept; "
    chain = f"type filter hook input priority 0; {accepted} iifname eth0 drop;"
    subprocess.run(
        host.command(["nft", f"table ip windows {{ chain in {{ {chain} }}; }}"]), check=True
    )
    yield
    subprocess.run(host.command(["nft", "delete table ip windows"]), check=True)


def test_a_windows_notebook_is_found_through_the_rules_that_nbdist_prints(hosts, tmp_path):
    laptop, pc = hosts
    command = laptop.command([windows_python_apart(tmp_path), "-c", ANNOUNCE])
    advised = firewall_advice("Windows", "python.exe"), port_advice(pc.address, 12356, 12357)
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        wait_for(lambda: addresses_seen_from(pc), "an announcement", WINE_SECONDS)
        with windows_firewall(laptop, "New-NetFirewallRule -Protocol TCP"):
            assert not addresses_seen_from(pc)

        for advice in advised:
            with windows_firewall(laptop, advice):
                found = wait_for(lambda: addresses_seen_from(pc), f"a way through:\n{advice}")
                assert found == [[laptop.address]]
