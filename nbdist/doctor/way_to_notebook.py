"""Checks of the way to the notebook: the route, its two ports, the code and the delay."""

import errno
import platform
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress

from nbdist.agent.finding_notebook import MUTE, explain_rejected_code, try_to_connect
from nbdist.doctor.findings import Finding, Status
from nbdist.doctor.network import gloo_interface_command
from nbdist.errors import NbdistError
from nbdist.machine.addresses import AdapterKind, adapters, address_towards, is_local_name
from nbdist.machine.firewall import port_advice
from nbdist.net import discovery, keys, pairing
from nbdist.net.sockets import DialResult, greets, is_mute
from nbdist.protocol.frames import port_range

# Windows repeats a refused attempt for two seconds before it reports it.
_PATIENCE_SECONDS = 4.0
_SLOW_SECONDS = 0.02


def check_way(
    address: str, port: int, code: str | None, can_pair: bool = True
) -> Iterator[Finding]:
    if is_local_name(address):
        if not (found := discovery.resolve(address)):
            text = f"No machine answers to {address}, or this network blocks multicast."
            yield Finding(Status.FAILED, "Name", text, "Give the address that %dist_init shows.")
            return
        yield Finding(Status.OK, "Name", f"{address} is {found[0]}.")
        address = found[0]
    try:
        ours = address_towards(address)
    except NbdistError as error:
        yield Finding(Status.FAILED, "Route", str(error))
        return
    yield _describe_route(ours)
    dialled, advice = port, port_advice(ours, *port_range(port))
    try:
        if is_notebook := greets(address, port, _PATIENCE_SECONDS):
            dialled = port + 1
            is_firewalled = not greets(address, dialled, _PATIENCE_SECONDS)
        else:  # A store has one port, and a notebook two.
            is_firewalled = is_mute(address, port + 1, _PATIENCE_SECONDS)
    except OSError as error:
        yield _explain_no_connection(error, f"{address}:{dialled}", advice)
        return
    if is_firewalled:
        remedy = f"If the address is right, run on the notebook's machine:\n{advice}"
        yield Finding(Status.FAILED, "Notebook", f"{address}:{dialled} {MUTE}.", remedy)
        return
    if is_notebook:
        yield Finding(Status.OK, "Notebook", f"{address} answers on {port} and {port + 1}.")
        if can_pair:
            yield _check_pairing(address, port, code)
    else:
        yield Finding(
            Status.FAILED if code else Status.NOTE,
            "Notebook",
            f"{address}:{port} is open, but not for workers.",
            "That is right for %dist_store and %dist_etcd. "
            "A worker needs the address that %dist_init shows.\n"
            f"If this is that address, its firewall is in the way. Run there:\n{advice}",
        )
    yield _check_delay(address, port)


def _describe_route(ours: str) -> Finding:
    text = f"From {ours}, which is this machine's --local-addr for torchrun."
    for adapter in adapters():
        if adapter.address == ours and adapter.kind != AdapterKind.LOOPBACK:
            command = gloo_interface_command(adapter)
            return Finding(Status.OK, "Route", text, f"Plain Gloo scripts may need: {command}")
    return Finding(Status.OK, "Route", text)


def _explain_no_connection(error: OSError, endpoint: str, firewall_commands: str) -> Finding:
    if isinstance(error, ConnectionRefusedError):
        text = f"{endpoint} refused: the machine is there, but nothing listens on that port."
        remedy = "Run this in the notebook, and copy the address it shows:\n  %dist_init --remote 2"
    elif isinstance(error, TimeoutError):
        text = f"{endpoint} is filtered: no answer at all, as from behind a firewall."
        remedy = f"If the address is right, run on the notebook's machine:\n{firewall_commands}"
    else:
        text = f"{endpoint} is unreachable ({error.strerror})."
        remedy = (
            "Check the address, that the machine is awake, and that neither is on a guest Wi-Fi."
        )
        if error.errno == errno.EHOSTUNREACH and platform.system() == "Darwin":
            remedy += "\nAllow this app in System Settings > Privacy & Security > Local Network."
        remedy += f"\nIf its firewall rejects this machine, run there:\n{firewall_commands}"
    return Finding(Status.FAILED, "Notebook", text, remedy)


def _check_pairing(address: str, port: int, code: str | None) -> Finding:
    """In a worker's order: a stored key first, then the code."""
    endpoint = f"{address}:{port}"
    if any(
        try_to_connect(address, port, key) is DialResult.ADMITTED
        for key in keys.notebook_keys(address)
    ):
        return Finding(Status.OK, "Pairing", "The notebook knows this machine; it needs no code.")
    if code is None:
        return Finding(
            Status.NOTE,
            "Pairing",
            "This machine is not paired with that notebook yet.",
            f"Give the code that %dist_init shows:\n  nbdist worker {endpoint} --code CODE",
        )
    try:
        answer = pairing.pair(address, port, code, socket.gethostname())
    except NbdistError as error:
        return Finding(Status.FAILED, "Pairing", str(error))
    if answer is DialResult.ADMITTED:
        return Finding(Status.OK, "Pairing", "The code is right, and this machine is now paired.")
    if answer in (DialResult.REFUSED, DialResult.SILENT):
        text = "The notebook stopped answering."
        return Finding(Status.FAILED, "Pairing", text, "Run %dist_init there, then try again.")
    return Finding(Status.FAILED, "Pairing", explain_rejected_code(answer, endpoint))


def _check_delay(address: str, port: int) -> Finding:
    """Opening a TCP connection takes one round trip."""
    round_trips = []
    for _ in range(5):
        start = time.perf_counter()
        with suppress(OSError), socket.create_connection((address, port), _PATIENCE_SECONDS):
            round_trips.append(time.perf_counter() - start)
    remedy = "Every collective pays the delay between ranks several times. Use a cable if you can."
    if not round_trips:
        return Finding(Status.FAILED, "Delay", "The connection comes and goes.", remedy)
    delay = statistics.median(round_trips)
    text = f"{delay * 1e3:.1f} ms for a round trip"
    if delay > _SLOW_SECONDS:
        return Finding(Status.NOTE, "Delay", f"{text}, which is slow for a LAN.", remedy)
    return Finding(Status.OK, "Delay", f"{text}.")
