"""Finding a notebook on the LAN by mDNS. What is heard only says where to dial: the keys decide.

Where multicast is blocked or denied, nothing is found and nothing fails.
"""

import hashlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address, IPv4Network
from typing import TYPE_CHECKING, NamedTuple

import psutil

from nbdist.machine.addresses import lan_addresses

if TYPE_CHECKING:  # It is slow to import, and a cluster on one machine never needs it.
    from zeroconf import ServiceInfo, Zeroconf

SWITCH = "NBDIST_MDNS"
IDLE_PAUSE_SECONDS = 8  # Between the looks of a worker that nobody is watching.

_SERVICE = "_nbdist._tcp.local."
_VERSION = "1"
_LISTEN_SECONDS = 1.5
_MOST_NOTEBOOKS = 16


class Announcement(NamedTuple):
    host: str
    fingerprint: str
    port: int  # The one that %dist_init shows.
    addresses: list[str]  # The likeliest first.


def is_on() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("off", "0", "false", "no")


def fingerprint(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


def look() -> list[Announcement]:
    """The notebooks that want ranks just now. Takes a second or two."""
    with _asking() as mdns:
        return _browse(mdns) if mdns else []
    return []


def resolve(name: str) -> list[str]:
    """The addresses of a name such as mac.local, as its system or its notebook gives them."""
    from zeroconf import AddressResolverIPv4

    with _asking() as mdns:
        if mdns:
            resolver = AddressResolverIPv4(f"{name}.")
            if resolver.request(mdns, _LISTEN_SECONDS * 1000):
                return _addresses_in(resolver)
            named = [it for it in _browse(mdns) if f"{it.host}.local".lower() == name.lower()]
            return [address for announcement in named for address in announcement.addresses]
    return []


def nearest_first(theirs: Iterable[str], ours: list[str]) -> list[str]:
    """By how alike each is to one of ours. An equal one is last: Docker's is equal everywhere."""

    def distance(address: str) -> tuple[bool, int]:
        apart = (int(IPv4Address(address)) ^ int(IPv4Address(own)) for own in ours)
        return address in ours, min(apart, default=0)

    return sorted(theirs, key=distance)


def on_our_subnets(theirs: Iterable[str]) -> list[str]:
    """Any other, such as one on the notebook's VPN, would lead through the router to a stranger."""
    ours = lan_addresses()
    subnets = [
        IPv4Network((entry.address, entry.netmask or 24), strict=False)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.address in ours
    ]
    return [it for it in theirs if any(IPv4Address(it) in subnet for subnet in subnets)]


@contextmanager
def _asking() -> Iterator["Zeroconf | None"]:
    """A new one each time has no stale answers, and knows this machine's present adapters."""
    from zeroconf import Error, Zeroconf

    with suppress(Error), ExitStack() as stack:
        mdns = None
        with suppress(OSError, RuntimeError):
            if is_on() and (ours := lan_addresses()):
                # Answers come straight back, so a PC needs no firewall rule for port 5353.
                mdns = stack.enter_context(Zeroconf([*ours], unicast=True))
        yield mdns


def _browse(mdns: "Zeroconf") -> list[Announcement]:
    from zeroconf import ServiceBrowser

    names: set[str] = set()
    with ServiceBrowser(mdns, _SERVICE, handlers=[lambda name, **_: names.add(name)]):
        time.sleep(_LISTEN_SECONDS)
    announcements = []
    for name in sorted(names)[:_MOST_NOTEBOOKS]:
        info = mdns.get_service_info(_SERVICE, name, 500)
        if info and info.port and info.port < 65535:
            facts = info.decoded_properties
            host = "".join(filter(str.isprintable, facts.get("host") or ""))
            announcements.append(
                Announcement(host, facts.get("id") or "", info.port, _addresses_in(info))
            )
    return announcements


def _addresses_in(info: "ServiceInfo") -> list[str]:
    return nearest_first(on_our_subnets(map(socket.inet_ntoa, info.addresses)), lan_addresses())


class _OnDemand:
    """Repeats `_step` on a thread of its own, which starts when it is first wanted."""

    def __init__(self) -> None:
        self._wanted = self._closed = False
        self._bell = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="nbdist-mdns", daemon=True)

    def want(self, wanted: bool) -> None:
        if wanted != self._wanted and is_on() and not self._closed:
            self._wanted = wanted
            self._bell.set()
            if self._thread.ident is None:
                self._thread.start()

    def close(self) -> None:
        self._wanted, self._closed = False, True
        self._bell.set()

    def _serve(self) -> None:
        while not self._closed:
            self._bell.clear()
            self._step()
            self._bell.wait(1 if self._wanted else None)
        self._step()

    def _step(self) -> None:
        raise NotImplementedError


class Announcer(_OnDemand):
    """Announces a notebook while that is wanted, on the addresses that it then listens on."""

    def __init__(self, listening_on: str, port: int, key: bytes) -> None:
        super().__init__()
        self._listening_on, self._port, self._key = listening_on, port, key
        self._name = ""
        self._announced: list[str] = []
        self._responders = ExitStack()
        self._failures: dict[str, str] = {}  # By address. Replaced whole, as others read it.

    @property
    def addresses(self) -> list[str]:
        return [it for it in lan_addresses() if self._listening_on in (it, "0.0.0.0")]

    @property
    def warning(self) -> str:
        """Empty, unless the announcement is wanted on an address and cannot be made there."""
        return "\n".join(
            f"This notebook cannot announce itself on {address} (mDNS, UDP port 5353: {reason}). "
            f"On that network, put {address}:{self._port} after `run.py worker`."
            for address, reason in self._failures.items()
        )

    def _step(self) -> None:
        from zeroconf import Error

        addresses = self.addresses if self._wanted else []
        missing = list(self._failures)
        if addresses != self._announced:
            with suppress(OSError, RuntimeError, Error):
                self._responders.close()
            self._announced = missing = addresses
            # Not the host's own name: macOS renames itself when another responder claims that.
            self._name = f"nbdist-{secrets.token_hex(6)}"
        failures = {}
        for address in missing:
            try:
                self._announce_on(address)
            except (OSError, RuntimeError, Error) as error:  # The next step tries again.
                failures[address] = getattr(error, "strerror", None) or repr(error)
        self._failures = failures

    def _announce_on(self, address: str) -> None:
        """Each address has its own responder, as zeroconf gives up on all when one is taken."""
        from zeroconf import ServiceInfo, Zeroconf

        host = socket.gethostname().partition(".")[0]
        facts = {"v": _VERSION, "id": fingerprint(self._key), "host": ascii(host)[1:-1][:200]}
        info = ServiceInfo(
            _SERVICE,
            f"{self._name}.{_SERVICE}",
            self._port,
            properties=facts,
            server=f"{self._name}.local.",
            parsed_addresses=self._announced,
        )
        with ExitStack() as stack:
            mdns = stack.enter_context(Zeroconf([address]))
            mdns.register_service(info, cooperating_responders=True)  # A random name: no probe.
            self._responders.push(stack.pop_all())


class NotebookFinder(_OnDemand):
    """Looks for one notebook's present addresses while that is wanted."""

    def __init__(self, port: int, key: bytes, name: str = "") -> None:
        super().__init__()
        self.addresses: list[str] = []
        self._notebook, self._name = (fingerprint(key), port), name

    def _step(self) -> None:
        found = []
        if self._wanted:
            ours = [it for it in look() if (it.fingerprint, it.port) == self._notebook]
            found = [address for announcement in ours for address in announcement.addresses]
            if self._name and not found:
                found = resolve(self._name)
        self.addresses = found
