"""Seeding the global random generators for a while."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy
import torch


@contextlib.contextmanager
def seeded(seed: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Python's, numpy's, and torch's on the CPU and `device`. They then go on where they were."""
    number = seed if isinstance(seed, int) else zlib.crc32(seed.encode())
    pythons, numpys = random.getstate(), numpy.random.get_state()
    card = torch.get_device_module(device) if device and device.type != "cpu" else None
    cards = card.get_rng_state(device) if card else None
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(number)
            numpy.random.seed(number)
            torch.default_generator.manual_seed(number)
            if card:
                card.manual_seed(number)
            yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)
        if card:
            card.set_rng_state(cards, device)


@contextlib.contextmanager
def own_draws(rank: int, passes: int) -> Iterator[None]:
    """Ranks with one seed would otherwise add the same noise, and drop the same units."""
    seed = random.Random(f"{torch.randint(1 << 31, (), device='cpu').item()} {rank} {passes}")
    with seeded(seed.getrandbits(32)):
        torch.manual_seed(seed.getrandbits(32))  # The cards' too.
        yield
