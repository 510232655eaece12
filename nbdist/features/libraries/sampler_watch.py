"""Noticing ranks that divide the data among them, and then step without exchanging anything."""

import inspect
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from nbdist.group.process_group import GuardedGroup
from nbdist.rank.rank_host import RankHost

# Not `broadcast` or `barrier`, by which ranks that train apart also keep in step.
_MERGING = re.compile(r"all_reduce|all_gather|average_parameters|(batch_)?isend|recv$|together$")


class SamplerWatch:
    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._has_judged = False  # In this cell.
        self._calls_before: int | None = None  # The cell's, when its sampler began.

        def iterate(sampler: DistributedSampler[Any]) -> Iterator[Any]:
            if self._calls_before is None and sampler.num_replicas > 1 and torch.is_grad_enabled():
                self._calls_before = host.world.timeline().count if host.world else None
            return plain_iterate(sampler)

        plain_iterate = host.patches.set(DistributedSampler, "__iter__", iterate)

    def begin_cell(self) -> None:
        self._has_judged, self._calls_before = False, None

    def stepped_alone(self) -> bool:
        """Ask after each step. Only the first since a sampler began can make it true."""
        if self._has_judged or self._calls_before is None:
            return False
        self._has_judged = True
        world = self._host.world
        if not world or not isinstance(dist.group.WORLD, GuardedGroup):  # Nothing is recorded.
            return False
        timeline = world.timeline()
        calls = timeline.operations[self._calls_before :]
        # A shared folder's own calls come from its barrier's line.
        barriers = {call.where for call in calls if call.kind.endswith("barrier")}
        if timeline.count > len(timeline.operations) or {call.where for call in calls} - barriers:
            return False
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
        return not any(map(_may_merge_later, itertools.takewhile(_is_in_cell, stack)))


def _is_in_cell(frame: FrameType) -> bool:
    return not str(frame.f_globals.get("__name__")).startswith(("IPython.", "nbdist.rank."))


def _may_merge_later(frame: FrameType) -> bool:
    """Local SGD also steps alone at first. Only its code, or the code that it calls, tells."""
    code = frame.f_code
    names = {*code.co_names, *code.co_varnames, *code.co_freevars}
    if code.co_name == "<module>":  # A cell's statements are compiled one by one.
        names.update(re.findall(r"\w+", "".join(linecache.getlines(code.co_filename))))
    variables = {**frame.f_globals, **frame.f_locals}
    things = [variables[name] for name in names & variables.keys()]
    things += [inspect.getattr_static(thing, name, None) for thing in things for name in names]
    for thing in things:
        if issubclass(type(thing), DistributedDataParallel):
            return True
        if type(thing) is FunctionType:
            names.update(getattr(inspect.unwrap(thing), "__code__", code).co_names)
    return any(map(_MERGING.match, names))
