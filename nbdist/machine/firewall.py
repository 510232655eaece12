"""How to let a Python through each system's firewall."""

import os
import sys

import psutil

from nbdist.machine.shell import quote

_MAC_FIREWALL = "sudo /usr/libexec/ApplicationFirewall/socketfilterfw"
_WINDOWS_ALLOW = "New-NetFirewallRule -DisplayName nbdist -Direction Inbound -Action Allow"
_MDNS_PORT = 5353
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
            # No protocol is named: the ranks use TCP, and a notebook is found over UDP.
            f"  {_WINDOWS_ALLOW} -RemoteAddress LocalSubnet -Program {program}"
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


def port_advice(caller: str, first_port: int, last_port: int) -> str:
    """The commands that let `caller` in, for a machine whose system and Python are unknown."""
    find_python = "from nbdist.machine.firewall import base_python; print(base_python())"
    from_caller = f"-RemoteAddress {caller} -LocalPort"
    return (
        "macOS, with the notebook's Python active:\n"
        f"  PYTHON=$(python -c '{find_python}')\n"
        f'  {_MAC_FIREWALL} --add "$PYTHON"\n'
        f'  {_MAC_FIREWALL} --unblockapp "$PYTHON"\n'
        "Windows, in PowerShell as administrator:\n"
        f"  {_WINDOWS_ALLOW} -Protocol TCP {from_caller} {first_port}-{last_port}\n"
        f"  {_WINDOWS_ALLOW} -Protocol UDP {from_caller} {_MDNS_PORT}\n"
        "Linux, with ufw:\n"
        f"  sudo ufw allow proto tcp from {caller} to any port {first_port}:{last_port}"
    )
