"""Objects that were made for one rank of one group, and would be silently wrong in another.

They are found when the group changes, so making and using them costs nothing until then.
"""

import gc
from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import torch.distributed as dist

from nbdist.errors import NbdistError

# By a class's name, which needs no import: the methods that deal data or work out to the ranks.
_SHARES = {
    "DistributedSampler": ("__iter__",),
    "ZeroRedundancyOptimizer": ("step",),
    # accelerate's, and so Trainer's.
    "BatchSamplerShard": ("__iter__",),
    "IterableDatasetShard": ("__iter__",),
}
_LOADER_ITERATOR = "_BaseDataLoaderIter"
_MESH = "DeviceMesh"
_MAX_SEARCHED = 2000  # Objects for each variable.

_MESH_REFUSAL = (
    "This device mesh, and any model or tensor sharded over it, was made before the cluster's "
    "ranks changed. Make the mesh and shard the model again on all ranks, and load a checkpoint. "
    "Each rank keeps its own shards, which `.to_local()` gives."
)


class _Outdated:
    __slots__ = ()
    refusal: str


def check_current(thing: object) -> None:
    if isinstance(thing, _Outdated):
        raise NbdistError(thing.refusal)


def belongs_to_one_rank(thing: object) -> bool:
    """Whether a copy of it would be wrong on another rank."""
    return _is_a(type(thing), *_SHARES, _LOADER_ITERATOR, _MESH)


def retire_meshes() -> None:
    """A mesh knows its groups by name, and torch gives those names to new groups."""
    for kind, meshes in _instances(_MESH).items():

        def equals(mesh: Any, other: object, kind: Any = kind) -> bool:
            # torch's caches would hand this mesh to tensors of a new one with the same shape.
            return type(other) is type(mesh) and kind.__eq__(mesh, other)

        members = dict.fromkeys(("get_group", "get_all_groups", "get_local_rank"), _refuse) | {
            "_dim_group_names": property(_refuse),
            "__eq__": equals,
            "__hash__": kind.__hash__,
        }
        _recast(kind, meshes, _MESH_REFUSAL, members)


def retire_shares(rank: int, size: int) -> None:
    """Samplers and the like, which were made while this was `rank` of `size`."""

    def refusal(what: str) -> str:
        return (
            f"This {what} was made for rank {rank} of {size}, before the cluster changed its size, "
            "so the ranks would repeat or miss some of the work. Make it again on all ranks, with "
            "any DataLoader that uses it."
        )

    for kind, things in _instances(*_SHARES, _LOADER_ITERATOR).items():
        methods = [name for base in kind.__mro__ for name in _SHARES.get(base.__name__, ())]
        if methods:
            shared = [it for it in things if size == 1 or getattr(it, "num_replicas", 0) != 1]
            _recast(kind, shared, refusal(kind.__name__), dict.fromkeys(methods, _refuse))
    # One that is in mid-epoch has drawn its indices already.
    for kind, iterators in _instances(_LOADER_ITERATOR).items():
        begun = [
            it for it in iterators if _holds(vars(it), lambda at: _is_a(type(at), "_Outdated"))
        ]
        members = dict.fromkeys(("__next__", "_reset"), _refuse)
        _recast(kind, begun, refusal("DataLoader's sampler"), members)


def outdated_names(namespace: Mapping[str, Any], *beyond: object) -> list[str]:
    """The variables that are, or visibly hold, such an object or a group that has ended.

    The search does not pass through what is `beyond`, which holds the current group.
    """

    def is_outdated(thing: object) -> bool:
        return issubclass(type(thing), (_Outdated, dist.ProcessGroup))

    return sorted(
        name
        for name, value in list(namespace.items())
        if not name.startswith("_") and _holds(value, is_outdated, namespace, *beyond)
    )


def _holds(root: object, is_wanted: Callable[[object], bool], *beyond: object) -> bool:
    """A bounded search that runs none of the objects' own code."""
    queue, seen = deque([root]), set(map(id, beyond))
    while queue and len(seen) < _MAX_SEARCHED:
        thing = queue.popleft()
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, type | ModuleType | FunctionType):
            continue
        seen.add(id(thing))
        if is_wanted(thing):
            return True
        if not (kind in (list, tuple, dict, set) and _is_long(thing)):
            queue.extend(filter(gc.is_tracked, gc.get_referents(thing)))
    return False


def _is_long(container: Any) -> bool:
    return len(container) > _MAX_SEARCHED


def _is_a(kind: type, *names: str) -> bool:
    return any(base.__name__ in names for base in kind.__mro__)


def _instances(*names: str) -> dict[type, list[Any]]:
    """By class, the objects of these classes that are not retired yet."""
    everything = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, everything)}.values()
    wanted = {id(it) for it in kinds if _is_a(it, *names) and not issubclass(it, _Outdated)}
    found: dict[type, list[Any]] = {}
    for thing in everything:
        if id(type(thing)) in wanted:
            found.setdefault(type(thing), []).append(thing)
    return found


def _refuse(thing: _Outdated, *_: object, **__: object) -> NoReturn:
    raise NbdistError(thing.refusal)


def _recast(kind: Any, things: list[Any], refusal: str, members: Mapping[str, object]) -> None:
    members = {**members, "refusal": refusal, "__slots__": (), "__module__": kind.__module__}
    retired = type(kind)(kind.__name__, (kind, _Outdated), members)
    for thing in things:
        thing.__class__ = retired
