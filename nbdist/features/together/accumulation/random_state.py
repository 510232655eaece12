"""Giving the ranks one random state, so that they shuffle and initialize as one computer."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy
import torch

from nbdist.features.together.accumulation.lockstep import Lockstep, lockstep
from nbdist.protocol.reports import Cell

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost


@contextlib.contextmanager
def equal_in_together_cell(host: "RankHost", cell: Cell) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if cell.together and len(cell.ranks) > 1 and host.world:
            with lockstep(host.world.channels) as ranks:
                stack.enter_context(equal_random_state(ranks, host.device))
        yield


@contextlib.contextmanager
def equal_random_state(
    ranks: Lockstep, device: torch.device, generators: Sequence[torch.Generator] = ()
) -> Iterator[None]:
    """The lowest rank's. A rank whose own was different gets that back afterwards."""
    own = _read(device, generators)
    lowest = ranks.leaders("a copy of the random state", own)
    differing = [name for name in own if own[name] != lowest.get(name, own[name])]
    _write({name: lowest[name] for name in differing}, device, generators)
    try:
        yield
    finally:
        _write({name: own[name] for name in differing}, device, generators)


def _read(device: torch.device, generators: Sequence[torch.Generator]) -> dict[str | int, Any]:
    legacy: Any = numpy.random.get_state()
    states: dict[str | int, Any] = {
        "python": random.getstate(),
        "numpy": (legacy[0], legacy[1].tolist(), *legacy[2:]),
        "cpu": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type != "cpu":
        state = torch.get_device_module(device).get_rng_state(device)
        states[device.type] = state.numpy().tobytes()
    return states | {at: it.get_state().numpy().tobytes() for at, it in enumerate(generators)}


def _write(
    states: dict[str | int, Any], device: torch.device, generators: Sequence[torch.Generator]
) -> None:
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            numpy.random.set_state(state)
        else:
            tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
            if isinstance(name, int):
                generators[name].set_state(tensor)
            elif name == "cpu":
                torch.set_rng_state(tensor)
            else:
                torch.get_device_module(device).set_rng_state(tensor, device)
