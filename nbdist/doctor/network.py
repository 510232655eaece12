"""Checks of this machine's side of the network. They send nothing."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from nbdist.cluster import ports
from nbdist.doctor.findings import Finding, Status
from nbdist.machine.addresses import Adapter, AdapterKind, adapters
from nbdist.machine.firewall import base_python, firewall_advice
from nbdist.machine.shell import set_variable

_WSL_ID = "{40E0AC32-46A5-438A-A0B2-2B479E8F2E90}"  # The same on every PC.
_KIND_NAMES = {
    AdapterKind.LAN: "LAN",
    AdapterKind.VPN: "VPN",
    AdapterKind.SELF_ASSIGNED: "no router",
    AdapterKind.VIRTUAL: "virtual",
}


def check_adapters() -> Iterator[Finding]:
    everything = adapters()
    outward = [adapter for adapter in everything if adapter.kind != AdapterKind.LOOPBACK]
    if outward:
        rows = [f"{each.address:<16} {each.name} ({_KIND_NAMES[each.kind]})" for each in outward]
        yield Finding(Status.OK, "Adapters", "\n".join(rows))
    else:
        text = "None is up, so only local ranks can run."
        yield Finding(Status.NOTE, "Adapters", text, "Connect this machine to the network.")
    if vpns := [adapter.name for adapter in outward if adapter.kind == AdapterKind.VPN]:
        yield Finding(
            Status.NOTE,
            "VPN",
            f"{', '.join(vpns)} is up, and may take or block traffic meant for the LAN.",
            "If machines cannot meet, disconnect it, or use VPN addresses on all of them.",
        )
    if setting := os.environ.get("GLOO_SOCKET_IFNAME"):
        yield _judge_gloo_interface(setting, everything)


def _judge_gloo_interface(setting: str, ours: list[Adapter]) -> Finding:
    kinds = {adapter.name: adapter.kind for adapter in reversed(ours)}
    remedy = f"Plain scripts need the adapter's exact name:\n  {gloo_interface_command(ours[0])}"
    for name in setting.split(","):
        if name not in kinds:
            text = f"GLOO_SOCKET_IFNAME names {name!r}, which is no adapter that is up here."
            return Finding(Status.FAILED, "Interface", text, remedy)
        if kinds[name] in (AdapterKind.VIRTUAL, AdapterKind.LOOPBACK):
            text = f"GLOO_SOCKET_IFNAME names {name!r}, which other machines cannot reach."
            return Finding(Status.NOTE, "Interface", text, remedy)
    return Finding(Status.OK, "Interface", f"GLOO_SOCKET_IFNAME is {setting}.")


def gloo_interface_command(adapter: Adapter) -> str:
    return set_variable(platform.system(), "GLOO_SOCKET_IFNAME", adapter.name)


def check_wsl(needs_lan: bool) -> Iterator[Finding]:
    """Behind WSL2's NAT a rank reaches the notebook, but the other ranks cannot reach it."""
    if platform.system() != "Linux":
        return
    if program := shutil.which("wslinfo"):
        asked = subprocess.run([program, "--networking-mode"], capture_output=True, text=True)
        behind_nat = asked.stdout.strip() == "nat"
    else:  # A WSL2 too old for wslinfo is too old for anything but NAT.
        behind_nat = platform.release().endswith("WSL2")
    if behind_nat:
        yield Finding(
            Status.FAILED if needs_lan else Status.NOTE,
            "WSL2",
            "This Linux is behind Windows' NAT, where other machines cannot reach it.",
            "Run the worker in Windows itself. Or, on Windows 11, put networkingMode=mirrored\n"
            "under [wsl2] in %USERPROFILE%\\.wslconfig, then in PowerShell as administrator:\n"
            f"  Set-NetFirewallHyperVVMSetting -Name '{_WSL_ID}' -DefaultInboundAction Allow\n"
            "  wsl --shutdown",
        )


def check_ports(choices: Sequence[int]) -> Finding:
    """Whether a notebook on this machine could wait for workers, and at which of these ports."""
    free = next(filter(ports.is_free, choices), None)
    if free == choices[0]:
        return Finding(Status.OK, "Ports", f"{free} and {free + 1} are free for a notebook.")
    text = f"{choices[0]} or the next is in use, as it is if a notebook here has remote ranks."
    if free:
        return Finding(Status.OK, "Ports", f"{text} Another notebook would take {free}.")
    spare = next(filter(ports.is_free, range(choices[-1] + 2, 65535, 2)))
    remedy = f"So are the others. For another notebook:\n  %dist_init --remote 2 --port {spare}"
    return Finding(Status.NOTE, "Ports", text, remedy)


def advise_on_firewall() -> Finding:
    return Finding(
        Status.NOTE,
        "Firewall",
        "It cannot be tested from inside. If other machines cannot connect to this one:",
        firewall_advice(platform.system(), base_python()),
    )
