"""Where a meeting point listens, and what it tells the PCs to dial."""

import errno
import socket

from nbdist.errors import NbdistError
from nbdist.machine.addresses import LOOPBACK, interface_address, lan_addresses

EVERY_ADDRESS = "0.0.0.0"


def choose_addresses(wanted: str | None) -> tuple[str, list[str]]:
    """The address to listen on, and those to print, the likeliest first."""
    if wanted is None:
        return EVERY_ADDRESS, lan_addresses() or [LOOPBACK]
    address = interface_address(wanted)
    return address, [address]


def listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), backlog=128)
    except OSError as error:
        problem = "is in use" if error.errno == errno.EADDRINUSE else "is not allowed"
        raise NbdistError(
            f"Port {port} {problem} on this machine: choose another with --port."
        ) from None


def describe_reach(addresses: list[str]) -> list[str]:
    """Lines on who can get in, and on what to try if the first address is not the right one."""
    if addresses[0] == LOOPBACK:
        return ["It has no password. Other machines cannot reach this address."]
    lines = ["It is open to the LAN: anyone there can read and change it, with no password."]
    if addresses[1:]:
        lines.append(f"This machine's other addresses: {', '.join(addresses[1:])}")
    return lines
