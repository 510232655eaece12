"""Several hosts on one Linux machine: network namespaces, joined by a bridge.

    with network(3) as (notebook, first, second):
        subprocess.Popen(first.command(["nbdist", "worker", notebook.address]))
        first.cut(second)

The bridge has a namespace of its own, so the machine's own network is never touched,
and no packet can leave.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.requirements import require

_NO_SUCH_CARD = "02:00:00:00:00:ff"
_MULTICAST = "224.0.0.0/4"
_NO_SNOOPING = ("mcast_snooping", "0")
_DIALLING = "tcp flags & (syn | ack) == syn"
# Arguments: the host name, the hosts file, then the command.
_TAKE_IDENTITY = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


class Host:
    """One host, with the adapter `eth0`, and no default route. Multicast reaches its LAN."""

    def __init__(self, namespace: str, number: int, switch: str, folder: Path) -> None:
        self.namespace = namespace
        self.address = f"10.77.0.{number + 10}"
        self._number = number
        self._switch = switch
        self._hosts_file = folder / f"hosts{number}"
        self._moves = 0
        self._arriving: set[str] = set()  # nftables rules, as is the next.
        self._leaving: set[str] = set()
        self.set_name(f"host{number}")

    def command(self, argv: Sequence[str | Path]) -> list[str]:
        """`argv`, run on this host. It keeps the pid that `Popen` reports."""
        return [
            *("ip", "netns", "exec", self.namespace, "unshare", "--uts"),
            *("sh", "-c", _TAKE_IDENTITY, "sh", self.name, str(self._hosts_file)),
            *("env", "NBDIST_MDNS=on"),  # Only here may a test send multicast.
            *map(str, argv),
        ]

    def set_name(self, name: str, resolves_to: str | None = "127.0.1.1") -> None:
        """The host name for later commands, and what /etc/hosts makes of it (as on Debian)."""
        self.name = name
        own_line = f"{resolves_to} {name}\n" if resolves_to else ""
        self._hosts_file.write_text(f"127.0.0.1 localhost\n{own_line}")

    def add_dead_end(self, name: str = "eth1") -> str:
        """Add an adapter that is up, has the default route and leads nowhere. Gives its address."""
        address, gateway = f"10.78.{self._number}.2", f"10.78.{self._number}.1"
        self._plug(name, f"dead{self._number}", address)
        self._ip("route", "add", "default", "via", gateway)
        # With a neighbour entry, packets vanish instead of failing at once.
        self._ip("neigh", "add", gateway, "lladdr", _NO_SUCH_CARD, "dev", name)
        return address

    def change_address(self) -> str:
        """Take a new address, as from DHCP, and give it. Rules that name the old one stay as is."""
        self._moves += 1
        old, self.address = self.address, f"10.77.0.{self._number + 10 + self._moves % 24 * 10}"
        self._ip("address", "delete", f"{old}/24", "dev", "eth0")
        self._ip("address", "add", f"{self.address}/24", "dev", "eth0")
        self._route_multicast()
        return self.address

    def cut(self, other: "Host | None" = None) -> None:
        """Silently drop every packet between this host and `other`, or anyone."""
        self._leaving.add(f"ip daddr {_addresses(other)} drop")
        self.cut_from(other)

    def cut_from(self, other: "Host | None" = None) -> None:
        """Drop packets in one direction only: those that arrive from `other`, or anyone."""
        self._filter_arriving(f"ip saddr {_addresses(other)} drop")

    def block_incoming(self, other: "Host | None" = None) -> None:
        """Act as a desktop firewall: this host can dial out, but `other`, or anyone, not in."""
        self._filter_arriving(f"ip saddr {_addresses(other)} {_DIALLING} drop")

    def reject_incoming(self, other: "Host | None" = None) -> None:
        """Answer new connections from `other`, or anyone, with a reset, as a closed port does."""
        self._filter_arriving(f"ip saddr {_addresses(other)} {_DIALLING} reject with tcp reset")

    def block_multicast(self) -> None:
        """Hear no multicast, as on a guest network."""
        self._filter_arriving(f"ip daddr {_MULTICAST} drop")

    def send_no_resets(self) -> None:
        """Act as Windows' firewall does by default: a closed port says nothing."""
        self._leaving.add("tcp flags & rst == rst drop")
        self._apply_rules()

    def reset_connections(self, other: "Host | None" = None, port: int | None = None) -> None:
        """Abort the TCP connections with `other`, or anyone, as an outage does on Windows.

        With a `port`, only those that have it at one end.
        """
        chosen = f"dst {other.address if other else '10.77.0.0/24'}"
        if port is not None:
            chosen += f" and ( sport = :{port} or dport = :{port} )"
        _run("ip", "netns", "exec", self.namespace, "ss", "-tK", "state", "established", chosen)

    def heal(self) -> None:
        """Undo every cut, block and rejection that was made through this host."""
        self._arriving.clear()
        self._leaving.clear()
        self._apply_rules()

    def shape(self, megabits: float | None) -> None:
        """Limit this host's link, each way, to so many Mbit/s. None lifts the limit."""
        for namespace, device in ((self.namespace, "eth0"), (self._switch, f"port{self._number}")):
            queue = ["pfifo"]
            if megabits is not None:
                burst = max(16_000, int(megabits * 1250))  # Bytes in 10 ms.
                queue = ["tbf", "rate", f"{megabits}mbit", "burst", str(burst), "latency", "100ms"]
            _run("tc", "-n", namespace, "qdisc", "replace", "dev", device, "root", *queue)

    def delay(self, milliseconds: float) -> None:
        """Hold this host's packets back, each way, until the network ends. Needs no netem."""
        require(all(map(shutil.which, ("vde_switch", "wirefilter"))), "needs vde-wirefilter")
        port, bridge, near, far = (f"{it}{self._number}" for it in ("port", "br", "near", "far"))
        ip, inside = ("ip", "-n", self._switch), ("ip", "netns", "exec", self._switch)
        _run(*ip, "link", "add", bridge, "up", "type", "bridge", *_NO_SNOOPING)
        for tap in near, far:
            _run(*ip, "tuntap", "add", tap, "mode", "tap")
        for device, master in (port, bridge), (near, bridge), (far, "lan"):
            _run(*ip, "link", "set", device, "up", "master", master)
        hub = str(self._hosts_file.with_name(f"hub{self._number}"))
        _run(*inside, "vde_switch", "--daemon", "--hub", "--tap", near, "--sock", hub)
        wire = 'sleep infinity | wirefilter -v "$0" -d "$1" >/dev/null 2>&1'  # It ends with stdin.
        command = [
            *inside,
            "setsid",
            "-f",
            "sh",
            "-c",
            wire,
            f"{hub}:tap://{far}",
            f"{milliseconds}",
        ]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)

    def _connect(self) -> None:
        self._ip("link", "set", "lo", "up")
        self._plug("eth0", f"port{self._number}", self.address)
        _run("ip", "-n", self._switch, "link", "set", f"port{self._number}", "master", "lan")
        self._route_multicast()

    def _route_multicast(self) -> None:
        self._ip("route", "replace", _MULTICAST, "dev", "eth0")

    def _plug(self, name: str, far_end: str, address: str) -> None:
        self._ip("link", "add", name, "type", "veth", "peer", far_end, "netns", self._switch)
        self._ip("address", "add", f"{address}/24", "dev", name)
        self._ip("link", "set", name, "up")
        _run("ip", "-n", self._switch, "link", "set", far_end, "up")

    def _filter_arriving(self, rule: str) -> None:
        self._arriving.add(rule)
        self._apply_rules()

    def _apply_rules(self) -> None:
        # Outgoing packets are dropped at the far end of the cable: dropped here, they would
        # fail the sender's system call, which a real cut does not.
        self._load(self.namespace, "ip", "eth0", "input", sorted(self._arriving))
        self._load(self._switch, "netdev", f"port{self._number}", "ingress", sorted(self._leaving))

    def _load(self, namespace: str, family: str, device: str, hook: str, rules: list[str]) -> None:
        table = f"table {family} faults{self._number}"
        place = f"{hook} device {device}" if hook == "ingress" else hook
        body = "".join(f"iifname {device} {rule}; " for rule in rules)
        script = (
            f"add {table}\ndelete {table}\n"
            f"{table} {{ chain drops {{ type filter hook {place} priority 0; {body}}}; }}\n"
        )
        _run("ip", "netns", "exec", namespace, "nft", "-f", "-", text_in=script)

    def _ip(self, *arguments: str) -> None:
        _run("ip", "-n", self.namespace, *arguments)


@contextmanager
def network(count: int) -> Iterator[list[Host]]:
    """`count` hosts on one LAN. Whatever still runs on them at the end is killed.

    Skips the test on a machine that cannot make them.
    """
    require(sys.platform == "linux" and os.geteuid() == 0, "network namespaces need root on Linux")
    require(all(map(shutil.which, ("ip", "tc", "nft"))), "needs iproute2 and nftables")
    switch = f"nbdist-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(_namespace(switch))
        # Without snooping, multicast reaches every port from the first packet on.
        _run("ip", "-n", switch, "link", "add", "lan", "up", "type", "bridge", *_NO_SNOOPING)
        hosts = [Host(f"{switch}-{number}", number, switch, folder) for number in range(count)]
        for host in hosts:
            stack.enter_context(_namespace(host.namespace))
            host._connect()
        # The kernel reports a new link as running up to a second later, unless asked about it.
        for host in hosts:
            _run("ip", "-n", switch, "link", "show", f"port{host._number}")
            host._ip("link", "show", "eth0")
        yield hosts


@contextmanager
def _namespace(name: str) -> Iterator[None]:
    made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
    require(made.returncode == 0, f"cannot make a network namespace: {made.stderr.strip()}")
    try:
        yield
    finally:
        for pid in _run("ip", "netns", "pids", name).split():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(pid)).kill()
        _run("ip", "netns", "delete", name)


def _addresses(host: Host | None) -> str:
    return host.address if host else "0.0.0.0/0"


def _run(*command: str, text_in: str = "") -> str:
    done = subprocess.run(command, input=text_in, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {done.stderr}{text_in}")
    return done.stdout
