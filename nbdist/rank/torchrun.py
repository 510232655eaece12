"""The environment by which libraries take a rank for a process that torchrun started."""

import os
import sys
from collections.abc import Mapping

import torch

from nbdist.machine.addresses import free_port

_ADVICE = "ACCELERATE_"  # Variables that are set only where the user has set none.


def hide_the_prompt() -> None:
    """IPython sets these, and Lightning refuses DDP where it finds them."""
    for name in ("ps1", "ps2", "ps3"):
        vars(sys).pop(name, None)


def variables_for(seat: Mapping[str, str], device: torch.device) -> dict[str, str]:
    """`seat` holds the rank's numbers, and the master's address."""
    variables = {
        **seat,
        "ROLE_NAME": "default",
        "ROLE_RANK": seat["RANK"],
        "ROLE_WORLD_SIZE": seat["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": "nbdist",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Nothing listens on the master's port.
    }
    if device.type == "cpu":
        variables["ACCELERATE_USE_CPU"] = "true"  # Otherwise it joins only GPUs.
    elif device.type == "cuda" and str(device.index) != seat["LOCAL_RANK"]:
        # Accelerate would take LOCAL_RANK for the card's number, and give that to DDP.
        variables["ACCELERATE_TORCH_DEVICE"] = str(device)
        variables["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    return variables


def solo_seat() -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"), "1"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port("127.0.0.1")),
    }


class Environment:
    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def give(self, variables: Mapping[str, str]) -> None:
        """Set those that are new or were removed. The user's own values stay until then."""
        before = self._given
        for name in before.keys() - variables.keys():
            if os.environ.get(name) == before[name]:
                del os.environ[name]
        for name, value in variables.items():
            present = os.environ.get(name)
            is_users_choice = name.startswith(_ADVICE) and present != before.get(name)
            if present is None or (value != before.get(name) and not is_users_choice):
                os.environ[name] = value
        self._given = dict(variables)
