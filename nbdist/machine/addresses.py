"""This machine's IPv4 addresses, read from its adapters: no probe and no name lookup."""

import errno
import os
import re
import socket
from collections.abc import Iterable
from enum import IntEnum
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

import psutil

from nbdist.errors import NbdistError

LOOPBACK = "127.0.0.1"

_VPN_NAME = re.compile(
    r"^(u?tun|tap|ppp|ipsec|wg|zt|feth|nordlynx|cscotun|gpd)"
    r"|vpn|tailscale|wireguard|zerotier|hamachi|anyconnect|globalprotect|cloudflarewarp",
    re.IGNORECASE,
)
_VIRTUAL_NAME = re.compile(
    r"^(docker|br-|virbr|vmnet|vmenet|vboxnet|vnic|bridge1\d\d|lx[cd]br|cni|podman|awdl|llw)"
    r"|vethernet \((wsl|default switch|docker|nat)|virtualbox|vmware|bluetooth|loopback"
    r"|\* \d+$",  # "Local Area Connection* 2" is Windows' own hotspot, in any language.
    re.IGNORECASE,
)
_VPN_RANGE = IPv4Network("100.64.0.0/10")  # Tailscale's.
_VIRTUAL_RANGE = IPv4Network("192.168.56.0/24")  # VirtualBox's, whose adapter is just "Ethernet 2".


class AdapterKind(IntEnum):
    """What an adapter leads to, the likeliest way to the other machines first."""

    LAN = 0
    VPN = 1
    SELF_ASSIGNED = 2  # No router answered; right only for a cable between two machines.
    VIRTUAL = 3
    LOOPBACK = 4


class Adapter(NamedTuple):
    """One IPv4 address of a network interface."""

    name: str
    address: str

    @property
    def kind(self) -> AdapterKind:
        address = IPv4Address(self.address)
        if address.is_loopback:
            return AdapterKind.LOOPBACK
        if _VIRTUAL_NAME.search(self.name) or address in _VIRTUAL_RANGE:
            return AdapterKind.VIRTUAL
        if address.is_link_local:
            return AdapterKind.SELF_ASSIGNED
        if _VPN_NAME.search(self.name) or address in _VPN_RANGE:
            return AdapterKind.VPN
        return AdapterKind.LAN


def best_first(candidates: Iterable[Adapter]) -> list[Adapter]:
    """Sorted by kind; adapters of one kind stay in the system's order."""
    return sorted(candidates, key=lambda adapter: adapter.kind)


def adapters() -> list[Adapter]:
    """The adapters that are up, loopback included, best first."""
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    return best_first(
        Adapter(name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name not in down
    )


def lan_addresses() -> list[str]:
    """Where other machines might reach this one, the likeliest first."""
    return [adapter.address for adapter in adapters() if adapter.kind != AdapterKind.LOOPBACK]


def parse_address(text: str) -> str:
    text = text.strip()
    if text.lower() == "localhost":
        return LOOPBACK
    try:
        address = IPv4Address(text)
    except ValueError:
        raise NbdistError(
            f"{text!r} is not a numeric IPv4 address: write four numbers, as in 192.168.1.20."
        ) from None
    if address.is_unspecified or address.is_multicast or address.is_reserved:
        raise NbdistError(f"{text} is not one machine's address: write one such as 192.168.1.20.")
    return str(address)


def is_local_name(text: str) -> bool:
    """Such as mac.local, which only the LAN's mDNS knows."""
    return bool(re.fullmatch(r"[\w-]{1,63}\.local", text, re.ASCII | re.IGNORECASE))


def parse_endpoint(text: str, default_port: int, names: bool = False) -> tuple[str, int]:
    """The address and port in `ADDRESS` or `ADDRESS:PORT`. With `names`, also in `NAME.local`."""

    def parse_machine(machine: str) -> str:
        name = machine.strip().removesuffix(".")
        if names and is_local_name(name):
            return name
        if names and name[:1].isalpha() and name.lower() != "localhost":
            raise NbdistError(
                f"{machine!r} is not a numeric IPv4 address or a .local name: "
                "write one such as 192.168.1.20 or mac.local."
            )
        return parse_address(machine)

    if text.count(":") != 1 or "/" in text:
        return parse_machine(text), default_port
    address, port = text.strip().split(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise NbdistError(f"{port!r} in {text!r} is not a port: write a number from 1 to 65535.")
    return parse_machine(address), int(port)


def address_towards(ip: str) -> str:
    """Our address on the route to `ip`."""
    # Connecting a UDP socket only consults the routing table.
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((ip if ":" in ip else parse_address(ip), 9))
        except OSError:
            raise NbdistError(
                f"This machine has no route to {ip}: check the address, "
                "and that both machines are on the same network."
            ) from None
        return str(probe.getsockname()[0])


def interface_address(name_or_ip: str) -> str:
    """The address of one of our adapters, given its name or that address."""
    ours = adapters()
    wanted = name_or_ip.strip().casefold().replace("localhost", LOOPBACK)
    for adapter in ours:
        if wanted in (adapter.name.casefold(), adapter.address):
            return adapter.address
    choices = ", ".join(f"{adapter.address} ({adapter.name})" for adapter in ours)
    raise NbdistError(
        f"{name_or_ip!r} is not an adapter or address of this machine: choose from {choices}."
    )


def free_port(address: str) -> int:
    """A TCP port that nobody uses on `address` just now."""
    with socket.socket() as listener:
        listener.bind((address, 0))
        return int(listener.getsockname()[1])


def is_port_free(port: int) -> bool:
    # Each address by itself: Windows and macOS let a wildcard share a port with one address.
    for address in ("0.0.0.0", *(adapter.address for adapter in adapters())):
        with socket.socket() as trial:
            if os.name == "posix":  # Or a connection that has just closed would count.
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                trial.bind((address, port))
            except OSError as error:
                if error.errno != errno.EADDRNOTAVAIL:
                    return False
    return True


def is_ours(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
