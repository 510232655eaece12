"""The states of torch's random generators, as bytes that another rank can take over."""

from collections.abc import Mapping

import torch
from torch import Tensor


def random_states(device: torch.device) -> dict[str, bytes]:
    """Of the CPU and of `device`, by the type of device."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def set_random_states(states: Mapping[str, bytes], device: torch.device) -> None:
    """Leaves out those of another type of device."""
    if "cpu" in states:
        torch.set_rng_state(as_state(states["cpu"]))
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(as_state(states[device.type]), device)


def as_state(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
