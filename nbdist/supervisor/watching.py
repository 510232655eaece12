"""Noticing further notebooks, after the first, at next to no cost while there are none."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address

from nbdist.agent.finding_notebook import NotebookAddress, try_to_connect
from nbdist.agent.uplink import FORGOTTEN
from nbdist.errors import NbdistError
from nbdist.net import discovery, keys
from nbdist.net.sockets import DialResult, listening
from nbdist.protocol.frames import ports_served_with

_STRANGER_SECONDS = 10  # Before a port that turned us away is tried again.


class NotebookWatcher:
    """It tries the laptop's ports. mDNS, which is dearer, only says where the laptop now is."""

    def __init__(
        self, first: NotebookAddress, typed_port: int | None, say: Callable[[str], None]
    ) -> None:
        """With no `typed_port`, any notebook of any paired laptop will do."""
        self._first, self._is_open_to_all, self._say = first, typed_port is None, say
        self._ports = {first.port, *ports_served_with(typed_port)}
        self._laptops = {first.key: first.address}
        self._announced: list[NotebookAddress] = []
        self._not_before: dict[NotebookAddress, float] = {}
        if discovery.is_on() and not IPv4Address(first.address).is_loopback:
            threading.Thread(target=self._look, name="nbdist-mdns", daemon=True).start()

    def find(self, is_served: Callable[[bytes, int], bool]) -> Iterator[NotebookAddress]:
        """One round: the notebooks that would let this machine in, and have no agent."""
        now = time.monotonic()
        usual = (
            NotebookAddress(address, port, key)
            for key, address in self._laptops.items()
            for port in self._ports
        )
        places = [
            it
            for it in dict.fromkeys([*self._announced, *usual])
            if not is_served(it.key, it.port) and self._not_before.get(it, now) <= now
        ]
        found = listening({(it.address, it.port + 1) for it in places})
        for place in places:
            if (place.address, place.port + 1) not in found or is_served(place.key, place.port):
                continue
            if not keys.knows_notebook(place.key):  # The user has unpaired it meanwhile.
                continue
            answer = try_to_connect(*place)
            if answer is DialResult.ADMITTED:
                self._laptops[place.key] = place.address
                self._ports.add(place.port)
                self._not_before.pop(place, None)
                yield place
            elif answer is not DialResult.REFUSED:
                if answer is DialResult.DENIED and place not in self._not_before:
                    self._say(FORGOTTEN)
                self._not_before[place] = time.monotonic() + _STRANGER_SECONDS

    def _look(self) -> None:
        while True:
            time.sleep(discovery.IDLE_PAUSE_SECONDS)
            laptops = [self._first.key]
            if self._is_open_to_all:
                with suppress(NbdistError):
                    laptops = keys.notebook_keys("")
            known = {discovery.fingerprint(key): key for key in laptops}
            self._announced = [
                NotebookAddress(address, it.port, known[it.fingerprint])
                for it in discovery.look()
                if it.fingerprint in known and (self._is_open_to_all or it.port in self._ports)
                for address in it.addresses
            ]
