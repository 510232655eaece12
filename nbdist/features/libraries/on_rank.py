"""Notes about Lightning, Accelerate and Trainer. They are only watched, never changed."""

import ast
import os
import sys
import traceback
import weakref
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.errors import CollectiveAbandoned
from nbdist.group.solo import is_solo
from nbdist.rank.rank_host import RankHost

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_LIBRARIES = (*_LIGHTNING, "accelerate", "transformers")
_TRAINERS = ("Trainer", "Accelerator", "Fabric")
_OR_SOLO = "If that is meant, use `%%distributed --solo`."


def install(host: RankHost) -> None:
    notes = _Notes(host)
    host.shell.events.register("pre_run_cell", notes.begin_cell)
    host.shell.events.register("post_run_cell", notes.end_cell)
    register_optimizer_step_pre_hook(notes.before_step)


class _Notes:
    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # In this cell.
        self._said: set[str] = set()
        self._made_solo: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def begin_cell(self, info: ExecutionInfo) -> None:
        self._stepped.clear()
        self._said.clear()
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
                "use it in `%%distributed --solo`."
            )

    def end_cell(self, result: ExecutionResult | None) -> None:
        for trainer in self._trainers().values():
            self._made_solo.setdefault(trainer, is_solo())
        cell, error = self._host.cell, result.error_in_exec if result else None
        if not cell or len(cell.ranks) == self._host.place.size or is_solo():
            return
        if isinstance(error, CollectiveAbandoned) and any(
            _package_of(frame) in _LIBRARIES for frame, _ in traceback.walk_tb(error.__traceback__)
        ):
            self._say("That library joins all the ranks. To train on these alone, add --solo.")

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        cell = self._host.cell
        if cell and len(cell.ranks) > 1 and dist.is_initialized() and not is_solo():
            for frame, _line in traceback.walk_stack(sys._getframe()):
                if note := self._why_apart(frame):
                    return self._say(note)

    def _why_apart(self, frame: FrameType) -> str:
        package = _package_of(frame)
        if package in _LIGHTNING and getattr(frame.f_locals.get("self"), "world_size", 0) == 1:
            return (
                "Lightning is training a separate model on each rank. To join them, pass "
                f'strategy="ddp", {_lightning_layout()}. {_OR_SOLO}'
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


def _lightning_layout() -> str:
    return f"devices={os.environ['LOCAL_WORLD_SIZE']}, num_nodes={os.environ['GROUP_WORLD_SIZE']}"


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_trainer(kind: type) -> bool:
    return any(
        base.__name__ in _TRAINERS and base.__module__.partition(".")[0] in _LIBRARIES
        for base in kind.__mro__
    )
