"""Seeding the global random generators for a while."""

import contextlib
import random
from collections.abc import Iterator

import numpy
import torch


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Python's, numpy's and torch's on the CPU. Afterwards they go on where they were."""
    pythons, numpys = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            numpy.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)


@contextlib.contextmanager
def own_draws(rank: int, passes: int) -> Iterator[None]:
    """Ranks with one seed would otherwise add the same noise, and drop the same units."""
    seed = random.Random(f"{torch.randint(1 << 31, (), device='cpu').item()} {rank} {passes}")
    with seeded(seed.getrandbits(32)):
        torch.manual_seed(seed.getrandbits(32))  # The cards' too.
        yield
