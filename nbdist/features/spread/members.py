"""The ranks that hold a model: whether they are all still there, and how to reach them."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist

from nbdist.errors import CollectiveError, NbdistError
from nbdist.features.spread.connection import IN_STEP, Connection
from nbdist.ranks import format_ranks, name_with_hosts

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

_SPREAD_AGAIN = "Call nbdist.spread again, and load your last checkpoint."
_IF_IT_RETURNS = (
    "If that machine is only asleep or cut off, the model works again once it is back. "
    "Otherwise call nbdist.spread again, and load your last checkpoint."
)


class Members:
    def __init__(self, host: "RankHost", name: str) -> None:
        """For the running cell's ranks. `name` is the same on all, and no other model has it."""
        assert host.cell and host.world
        self.rank, self.ranks = host.place.rank, sorted(host.cell.ranks)
        self.hosts = dict(host.world.hosts)
        self.layers: dict[int, range] = {}  # Once they are placed.
        self.cell = -1
        self.name, self._host = name, host
        self._world, self._keys = host.world, host.world.known_keys
        self._group: dist.ProcessGroup
        self._tags: Iterator[int]

    def connect(self, activity: str) -> Connection:
        cell, world = self._host.cell, self._host.world
        if cell is None or world is None:
            raise NbdistError(f"A spread model works only while a cell runs. {IN_STEP}")
        if self._host.place.rank != self.rank or self._host.place.size <= self.ranks[-1]:
            raise NbdistError(
                f"The cluster has lost or renumbered the ranks of this model. {self._layout()} "
                f"{_SPREAD_AGAIN}"
            )
        if world is not self._world:  # The cluster has changed its size, and so all of its keys.
            keys = {rank: key for rank, key in world.known_keys.items() if self._is_same(rank)}
            self._world, self._keys = world, keys
        if losses := self._losses():
            raise NbdistError(losses)
        if not set(cell.ranks).issuperset(self.ranks):
            raise NbdistError(
                f"This cell does not run on all ranks of the spread model. {self._layout()}"
            )
        world.need_all_ranks()
        if cell.id != self.cell:
            self.cell, self._tags = cell.id, itertools.count()
            self._group = world.group_for_sends(f"{self.name}/{cell.id}")

        def explain(error: CollectiveError) -> Exception:
            if losses := self._losses():
                return NbdistError(losses)
            return type(error)(f"{error}\nIt was part of {activity}. {IN_STEP}")

        return Connection(self._group, next(self._tags), self.ranks, activity, explain)

    def _losses(self) -> str:
        dead = self._world.dead_ranks
        lost = [rank for rank in self.ranks if rank in dead or not self._is_same(rank)]
        names = " and ".join(
            f"{name_with_hosts([rank], self.hosts)}, which held {self._name_layers(rank)}"
            for rank in lost
        )
        advice = _IF_IT_RETURNS if all(map(self._is_same, lost)) else _SPREAD_AGAIN
        return f"The model has lost {names}. {advice}" if lost else ""

    def _is_same(self, rank: int) -> bool:
        """Whether the process that loaded those layers has not been replaced."""
        return rank in self._keys and self._world.known_keys.get(rank) == self._keys[rank]

    def _layout(self) -> str:
        parts = (
            f"{self._name_layers(rank)} on {name_with_hosts([rank], self.hosts)}"
            for rank in self.ranks
        )
        return f"It has {', '.join(parts)}."

    def _name_layers(self, rank: int) -> str:
        own = self.layers.get(rank)
        return f"layer{'s' * (len(own) > 1)} {format_ranks(own)}" if own else "no layer"
