"""Giving the ranks one random state, so that they shuffle and initialize as one computer."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy
import torch

from nbdist.features.together.accumulation.lockstep import Lockstep, lockstep
from nbdist.group.models.random_states import as_state, random_states, set_random_states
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


def _read(device: torch.device, generators: Sequence[torch.Generator]) -> dict[str, Any]:
    legacy: Any = numpy.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (legacy[0], legacy[1].tolist(), *legacy[2:]),
        **random_states(device),
        **{str(at): it.get_state().numpy().tobytes() for at, it in enumerate(generators)},
    }


def _write(
    states: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator]
) -> None:
    set_random_states(states, device)
    for name, state in states.items():
        if name == "python":
            random.setstate(state)
        elif name == "numpy":
            numpy.random.set_state(state)
        elif name.isdigit():
            generators[int(name)].set_state(as_state(state))
