"""Which rank holds which layers, from their sizes and the free memory. Pure."""

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbdist.errors import NbdistError
from nbdist.wording import counted, name_size

_FASTEST_FIRST = ("cuda", "mps", "cpu")
_USABLE = 0.95  # The rest is for fragmentation, and for what the desktop takes later.
_CROWDED = 0.7  # Beyond this, the cards have better uses than an embedding.
_STEPS = 1 << 40  # Fine enough to even out a small model on large cards.


class ModelSizes(NamedTuple):
    """In bytes."""

    layers: tuple[int, ...]
    shared: int  # What every rank holds: all that is outside the layers.
    embedding: int  # The part of `shared` that could stay in host memory.
    cache: int  # For each layer.
    activations: int


class FreeMemory(NamedTuple):
    rank: int
    host: str
    device: str
    size: int


class Placement(NamedTuple):
    layers: dict[int, range]  # By rank, in the order in which they run. A range may be empty.
    embedding_on_host: bool

    def summary(self, sizes: ModelSizes) -> str:
        parts = (
            f"rank {rank} holds {len(own)} "
            f"({name_size(sizes.shared + sum(sizes.layers[at] for at in own), brief=True)})"
            for rank, own in sorted(self.layers.items())
        )
        return f"{counted(len(sizes.layers), 'layer')}: {', '.join(parts)}."


def place(
    sizes: ModelSizes, memories: Sequence[FreeMemory], shares: Sequence[float] | None = None
) -> Placement | None:
    """None if the model does not fit. `shares` are in the order of `memories`."""
    costs = [size + sizes.cache for size in sizes.layers]
    free = _usable(memories)
    ordered = sorted(memories, key=lambda memory: (_slowness(memory), memory.rank))
    cards = [free[memory.rank] for memory in memories if _is_card(memory)]
    crowded = sum(costs) + len(cards) * sizes.shared > _CROWDED * sum(cards)
    for on_host in (True,) if crowded and cards and sizes.embedding else (False, True):
        rooms = {
            memory.rank: free[memory.rank]
            - (sizes.shared + sizes.activations)
            + (sizes.embedding if on_host and _is_card(memory) else 0)
            for memory in ordered
        }
        if shares is None:
            layers = _by_memory(costs, ordered, rooms)
        else:
            share_of = {memory.rank: share for memory, share in zip(memories, shares, strict=True)}
            layers = _by_shares(len(costs), {rank: share_of[rank] for rank in rooms})
        if _count(layers) == len(costs) and all(
            sum(costs[at] for at in own) <= rooms[rank] for rank, own in layers.items()
        ):
            return Placement(layers, on_host)
    return None


def too_large(
    sizes: ModelSizes,
    smaller: Mapping[str, ModelSizes],
    memories: Sequence[FreeMemory],
    shares: Sequence[float] | None = None,
) -> NbdistError:
    """`smaller` has the sizes under other arguments, the mildest first."""
    weights = sum(sizes.layers) + sizes.shared
    each = sizes.shared - sizes.embedding + sizes.activations
    needed = sum(sizes.layers) + len(sizes.layers) * sizes.cache + len(memories) * each
    free = _usable(memories)
    rooms = ", ".join(
        f"{name_size(free[it.rank])} on rank {it.rank} ({it.host}, {it.device})" for it in memories
    )
    if shares is not None and place(sizes, memories):
        advice = "It would fit without `shares`."
    elif fitting := next((how for how in smaller if place(smaller[how], memories, shares)), None):
        advice = f"It would fit with {fitting}."
    else:
        advice = "No dtype or quantization would fit: add a machine, or choose a smaller model."
    return NbdistError(
        f"The model does not fit, so its weights were not fetched. They take {name_size(weights)}. "
        f"It needs {name_size(needed)} with room to run, in whole layers of up to "
        f"{name_size(max(sizes.layers) + sizes.cache)}, and {name_size(each)} of that on every "
        f"rank. There is room for {rooms}.\n{advice} If an earlier model is still loaded, `del` it."
    )


def _slowness(memory: FreeMemory) -> int:
    return _FASTEST_FIRST.index(memory.device.partition(":")[0])


def _is_card(memory: FreeMemory) -> bool:
    return _slowness(memory) == 0


def _usable(memories: Sequence[FreeMemory]) -> dict[int, int]:
    """Ranks that use the same memory get equal parts of it. MPS uses the host's."""
    pools = {it.rank: (it.host, it.device if _is_card(it) else "") for it in memories}
    users = Counter(pools.values())
    return {it.rank: int(it.size * _USABLE / users[pools[it.rank]]) for it in memories}


def _by_memory(
    costs: list[int], ordered: Sequence[FreeMemory], rooms: dict[int, int]
) -> dict[int, range]:
    """Fills the faster kinds of device first, and devices of one kind to the same fraction."""
    ends = [0, *itertools.accumulate(costs)]

    def fill(level: int) -> dict[int, range]:
        layers, start = {}, 0
        for memory in ordered:
            steps = min(max(level - _slowness(memory) * _STEPS, 0), _STEPS)
            room = max(rooms[memory.rank], 0) * steps // _STEPS
            stop = bisect.bisect_right(ends, ends[start] + room) - 1
            layers[memory.rank], start = range(start, stop), stop
        return layers

    levels = range(len(_FASTEST_FIRST) * _STEPS)
    return fill(bisect.bisect_left(levels, len(costs), key=lambda at: _count(fill(at))))


def _count(layers: dict[int, range]) -> int:
    return sum(map(len, layers.values()))


def _by_shares(count: int, shares: dict[int, float]) -> dict[int, range]:
    totals = [0, *itertools.accumulate(shares.values())]
    ends = [round(count * total / totals[-1]) for total in totals]
    return dict(zip(shares, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
