"""How to let a Python through each system's firewall."""

import os
import sys

import psutil

from nbdist.machine.shell import quote

_MAC_FIREWALL = "sudo /usr/libexec/ApplicationFirewall/socketfilterfw"
_EACH_LINUX_SUBNET = "for net in $(ip -4 route show scope link | cut -d' ' -f1); do"


def base_python() -> str:
    """The program that firewalls see. A venv's `python` only starts it or links to it."""
    try:
        return psutil.Process().exe()
    except (psutil.Error, OSError):
        return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def firewall_advice(system: str, python: str) -> str:
    """The commands that let `python` accept connections from the LAN, and where to type them."""
    program = quote(system, python)
    if system == "Windows":
        return (
            "In PowerShell, run as administrator:\n"
            # Dismissing Windows' prompt leaves rules that block, and those beat any that allow.
            f"  Get-NetFirewallApplicationFilter -Program {program} -ErrorAction Ignore"
            " | Get-NetFirewallRule | Where-Object Action -eq Block | Remove-NetFirewallRule\n"
            "  New-NetFirewallRule -DisplayName nbdist -Direction Inbound -Action Allow"
            f" -Protocol TCP -RemoteAddress LocalSubnet -Program {program}"
        )
    if system == "Darwin":
        return (
            "In Terminal:\n"
            f"  {_MAC_FIREWALL} --add {program}\n"
            f"  {_MAC_FIREWALL} --unblockapp {program}"
        )
    # Linux's firewalls know no programs, and Gloo's ports are random: admit the local networks.
    return (
        "With ufw:\n"
        f"  {_EACH_LINUX_SUBNET} sudo ufw allow proto tcp from $net; done\n"
        "With firewalld:\n"
        f"  {_EACH_LINUX_SUBNET} sudo firewall-cmd --zone=trusted --add-source=$net; done"
    )
