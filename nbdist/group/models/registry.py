"""The live models of a rank that a fault can leave in mid-step, of whatever kind."""

import threading
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.errors import NbdistError, describe
from nbdist.group.models.training_state import checksum, optimizer_state
from nbdist.group.models.watched_model import ModelWatch
from nbdist.group.rules.calls import CellRun
from nbdist.patches import Patches
from nbdist.protocol.reports import Checksums, ModelUse, Recovery


class Models:
    """To add a kind of model, put a `ModelWatch` into `watches` for each one that is made."""

    def __init__(self, patches: Patches) -> None:
        self.watches: weakref.WeakKeyDictionary[Any, ModelWatch] = weakref.WeakKeyDictionary()
        self.remedy = ""  # For a model that could not be reset, if a feature has one.
        self._run: CellRun | None = None
        self._made: Counter[tuple[int, object]] = Counter()
        self._used: set[str] = set()  # The keys of the latest cell's models.
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # The latest cell's optimizers.
        patches.callback(register_optimizer_step_pre_hook(self._note_step).remove)

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self.is_at_work():
            self._stepped.add(optimizer)

    def new_origin(self, kind: object) -> str:
        """Names the next model of this kind, alike on all ranks that run the same cell."""
        run = self._run
        if run is None or threading.get_ident() != run.thread:
            return ""
        self._made[run.cell.id, kind] += 1
        return f"{run.cell.id}.{self._made[run.cell.id, kind]}"

    def is_at_work(self) -> bool:
        """A thread from an earlier cell may be training, and this cell's fault is not its own."""
        run, thread = self._run, threading.current_thread()
        return run is not None and (thread.ident == run.thread or thread not in run.older_threads)

    def begin_cell(self, run: CellRun) -> None:
        self._run = run
        self._made.clear()
        self._stepped.clear()

    def end_cell(self) -> tuple[ModelUse, ...]:
        """What the cell did with the models that it used, in the order of their making."""
        self._run = None
        uses = [use for model, at in list(self.watches.items()) if (use := at.end_cell(model))]
        self._used = {use.key for use in uses}
        return tuple(uses)

    def leave(self, group: object) -> None:
        """The default group is ending."""
        for model, watch in list(self.watches.items()):
            watch.leave(model, group)

    def join(self, group: Any) -> None:
        """This is the new default group."""
        for model, watch in list(self.watches.items()):
            watch.join(model, group)

    def recover(self, namespace: dict[str, Any], repairs: Mapping[str, bool] | None) -> Recovery:
        """One model's trouble never keeps another from being repaired."""
        names = _names_of_modules(namespace)
        checksums: dict[str, Checksums] = {}
        problems = []
        for model, watch in list(self.watches.items()):
            module = watch.module_of(model)
            known_as = names.get(id(module), [])
            # Any other model without a name may be garbage that has not been collected yet.
            labels = known_as or ([watch.key] if watch.key in self._used else [])
            try:
                if repairs is None:
                    watch.origin = ""  # A replaced rank knows nothing of earlier cells.
                    watch.repair_unasked(model)
                elif watch.key in repairs:
                    watch.repair(model, repairs[watch.key])
                if labels and watch.is_replicated:
                    earlier = checksums.get(labels[0], Checksums())  # Copies share a key.
                    weights, optimizers = _checksums(module, self._stepped)
                    found = Checksums(earlier.weights + weights, earlier.optimizers + optimizers)
                    checksums |= dict.fromkeys(labels, found)
            except Exception as error:
                name = f"`{known_as[0]}`" if known_as else f"A {type(module).__name__}"
                problems.append(f"{name}: {_explain(error, self.remedy)}")
        return Recovery(checksums, tuple(problems))


def _explain(error: Exception, remedy: str) -> str:
    if isinstance(error, NbdistError):
        return str(error)
    return f"It could not be reset and compared with the other ranks' ({describe(error)}). {remedy}"


def _names_of_modules(namespace: dict[str, Any]) -> dict[int, list[str]]:
    """By id, also through torch.compile's wrapper. It runs none of an arbitrary object's code."""
    names: dict[int, list[str]] = {}
    for name, value in list(namespace.items()):
        if issubclass(type(value), torch.nn.Module) and not name.startswith("_"):
            inner = vars(value).get("_modules", {}).get("_orig_mod", value)
            names.setdefault(id(inner), []).append(name)
    return names


def _checksums(module: torch.nn.Module, optimizers: Collection[Any]) -> tuple[str, str]:
    """A step that is cut short can change its momentum, and no weight yet.

    Buffers, such as batch statistics, rightly differ between ranks, as does ZeRO's inner optimizer.
    """
    inner = [getattr(it, "optim", None) for it in optimizers]
    states = [optimizer_state(module, it) for it in optimizers if it not in inner]
    sums = sorted(checksum(state.values()) for state in states if state)
    return f"{checksum(module.parameters()):08x}", "".join(f"{it:08x}" for it in sums)
