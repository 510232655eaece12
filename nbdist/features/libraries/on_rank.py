"""Notes for when a training library would not do on this rank what the user expects."""

import ast
import os
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.errors import CollectiveAbandoned
from nbdist.features.libraries import lightning_patches, loss_scaling
from nbdist.features.libraries.sampler_watch import SamplerWatch
from nbdist.group.solo import is_solo
from nbdist.rank.rank_host import RankHost

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_LIBRARIES = (*_LIGHTNING, "accelerate", "transformers")
_TRAINERS = ("Trainer", "Accelerator", "Fabric")
_PLACE_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_OR_SOLO = "If that is meant, use `%%distributed --solo`."


def install(host: RankHost) -> None:
    notes = _Notes(host)
    host.shell.events.register("pre_run_cell", notes.begin_cell)
    host.shell.events.register("post_run_cell", notes.end_cell)
    register_optimizer_step_pre_hook(notes.before_step)
    register_optimizer_step_post_hook(notes.after_step)
    lightning_patches.install(host.patches)
    loss_scaling.install(host)


class _Notes:
    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # In this cell.
        self._said: set[str] = set()
        self._made_solo: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._samplers = SamplerWatch(host)
        self._places: set[tuple[str, str | None]] = set()  # Each value that a cell has had.

    def begin_cell(self, info: ExecutionInfo) -> None:
        self._stepped.clear()
        self._said.clear()
        self._samplers.begin_cell()
        self._places.update((name, os.environ.get(name)) for name in _PLACE_VARIABLES)
        strangers = {
            name
            for name, trainer in self._trainers().items()
            if self._made_solo.get(trainer, is_solo()) != is_solo()
        }
        for name in sorted(strangers and strangers & self._names_in_use(info.raw_cell or "")):
            self._say(
                f"`{name}` was made for the whole cluster, so it does not work in a solo cell: "
                "make another here."
                if is_solo()
                else f"`{name}` was made in a solo cell, and here it may mix the ranks' results: "
                "use it in `%%distributed --solo`, or under --together if it was made so."
            )

    def end_cell(self, result: ExecutionResult | None) -> None:
        for trainer in self._trainers().values():
            self._made_solo.setdefault(trainer, is_solo())
        cell, error = self._host.cell, result.error_in_exec if result else None
        if not cell or not isinstance(error, Exception):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        self._name_old_place(frames)
        if len(cell.ranks) == self._host.place.size or is_solo():
            return
        if isinstance(error, CollectiveAbandoned) and any(
            _package_of(frame) in _LIBRARIES for frame in frames
        ):
            self._say("That library joins all the ranks. To train on these alone, add --solo.")

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        self._name_old_place(frames)
        if self._has_partners() and (note := next(filter(None, map(self._why_apart, frames)), "")):
            self._say(note)

    def after_step(self, *_: object) -> None:
        """Not before it: a step that is given a closure runs the backward pass itself."""
        if torch.compiler.is_compiling() or not self._samplers.stepped_alone():
            return
        if self._has_partners() and not self._said:  # An earlier note has named the cause.
            self._say(
                "Each rank is training a separate model on a part of the data: a "
                "DistributedSampler divides it, but the ranks exchanged no gradients before this "
                "step. Wrap the model in DistributedDataParallel, or use `%%distributed --solo`, "
                "where each rank has all the data."
            )

    def _has_partners(self) -> bool:
        cell = self._host.cell
        return cell is not None and len(cell.ranks) > 1 and dist.is_initialized() and not is_solo()

    def _name_old_place(self, frames: Iterable[FrameType]) -> None:
        """Of a running module that keeps a number which only an earlier cell had."""
        for frame in frames:
            for name in _PLACE_VARIABLES if _package_of(frame) != "__main__" else ():
                kept, now = frame.f_globals.get(name), os.environ.get(name)
                if type(kept) is int and str(kept) != now and (name, str(kept)) in self._places:
                    return self._say(
                        f"`{_package_of(frame)}` has kept {name}={kept} since it was imported, "
                        f"but this cell has {name}={now}. Run %dist_restart, and import it first "
                        f"in {'a solo' if is_solo() else 'an ordinary'} cell."
                    )

    def _why_apart(self, frame: FrameType) -> str:
        package = _package_of(frame)
        if package in _LIGHTNING and getattr(frame.f_locals.get("self"), "world_size", 0) == 1:
            return (
                "Lightning is training a separate model on each rank. To join them, "
                f"{lightning_patches.remedy()}. {_OR_SOLO}"
            )
        if package == "accelerate":
            state = getattr(frame.f_locals.get("self"), "accelerator_state", None)
            if getattr(state, "num_processes", 0) == 1:
                remedy = (
                    "It cannot join ranks on MPS: start them with --device cpu."
                    if self._host.device.type == "mps"
                    else "On the CPU, a first `PartialState()` needs cpu=True: pass that, after "
                    "%dist_restart. An Accelerator from a solo cell stays alone."
                )
                return f"Accelerate is training a separate model on this rank. {remedy} {_OR_SOLO}"
        return ""

    def _trainers(self) -> dict[str, Any]:
        if not any(name in sys.modules for name in _LIBRARIES):
            return {}
        variables = list(self._host.namespace.items())
        return {name: value for name, value in variables if _is_trainer(type(value))}

    def _names_in_use(self, code: str) -> set[str]:
        """Those that the cell reads, and does not set."""
        try:
            tree = ast.parse(self._host.shell.transform_cell(code))
        except SyntaxError:
            return set()
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        written = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
        return {node.id for node in names} - written

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            print(note, file=sys.stderr)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_trainer(kind: type) -> bool:
    return any(
        base.__name__ in _TRAINERS and base.__module__.partition(".")[0] in _LIBRARIES
        for base in kind.__mro__
    )
