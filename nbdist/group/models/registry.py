"""The live DDP and FSDP2 models of a rank."""

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.errors import NbdistError
from nbdist.group.models.ddp import DdpWatch, watch_ddp
from nbdist.group.models.fsdp import watch_fsdp
from nbdist.group.models.reducer import HookInstaller
from nbdist.group.models.watched_model import Watch, describe
from nbdist.group.rules.calls import CellRun
from nbdist.group.transport.staging import HostBuffers, Staging
from nbdist.patches import Patches
from nbdist.protocol.reports import Checksums, ModelUse, Recovery


class Models:
    def __init__(self, patches: Patches) -> None:
        self._watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()
        self._run: CellRun | None = None
        self._made: Counter[tuple[int, object]] = Counter()
        self._used: set[str] = set()  # The keys of the latest cell's models.
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()  # The latest cell's optimizers.
        patches.callback(register_optimizer_step_pre_hook(self._note_step).remove)
        watch_ddp(patches, self._watches, self)
        watch_fsdp(patches, self._watches, self)

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self.is_at_work():
            self._stepped.add(optimizer)

    def new_origin(self, kind: object) -> str:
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
        uses = [use for model, at in list(self._watches.items()) if (use := at.end_cell(model))]
        self._used = {use.key for use in uses}
        return tuple(uses)

    def leave(self, group: object) -> None:
        """The default group is ending."""
        for model, watch in list(self._watches.items()):
            if isinstance(watch, DdpWatch) and model.process_group is group:
                watch.awaits_group = not hasattr(model, "device_mesh")

    def join(self, group: Any) -> None:
        """Move the DDP models of the default group that ended to this one."""
        for model, watch in list(self._watches.items()):
            if isinstance(watch, DdpWatch) and watch.awaits_group:
                watch.move(model, group)

    def hook_of(self, model: Any) -> HookInstaller | None:
        watch = self._watches.get(model)
        return watch.install_hook if isinstance(watch, DdpWatch) else None

    def give_hook(self, model: Any, install_hook: HookInstaller | None) -> None:
        """For a copy of a DDP model, which torch leaves without. It counts from the next repair."""
        if isinstance(watch := self._watches.get(model), DdpWatch):
            watch.install_hook = install_hook

    def recover(self, namespace: dict[str, Any], repairs: Mapping[str, bool] | None) -> Recovery:
        """One model's trouble never keeps another from being repaired."""
        names = _names_of_modules(namespace)
        checksums: dict[str, Checksums] = {}
        problems = []
        for model, watch in list(self._watches.items()):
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
                if labels and isinstance(watch, DdpWatch) and len(watch.ranks) > 1:
                    earlier = checksums.get(labels[0], Checksums())  # Copies share a key.
                    # A step that is cut short can change its momentum, and no weight yet.
                    states = sorted(map(_checksum_of, _states_for(module, self._stepped)))
                    found = Checksums(
                        earlier.weights + checksum(module), earlier.optimizers + "".join(states)
                    )
                    checksums |= dict.fromkeys(labels, found)
            except Exception as error:
                name = f"`{known_as[0]}`" if known_as else f"A {type(module).__name__}"
                problems.append(f"{name}: {_explain(error)}")
        return Recovery(checksums, tuple(problems))


def _explain(error: Exception) -> str:
    if isinstance(error, NbdistError):
        return str(error)
    return (
        f"It could not be reset and compared with the other ranks' ({describe(error)}). Before "
        "training on, run %dist_resync with its name and its optimizer's."
    )


def _names_of_modules(namespace: dict[str, Any]) -> dict[int, list[str]]:
    """By id, also through torch.compile's wrapper. It runs none of an arbitrary object's code."""
    names: dict[int, list[str]] = {}
    for name, value in list(namespace.items()):
        if issubclass(type(value), torch.nn.Module) and not name.startswith("_"):
            inner = vars(value).get("_modules", {}).get("_orig_mod", value)
            names.setdefault(id(inner), []).append(name)
    return names


def checksum(module: torch.nn.Module) -> str:
    """Of the parameters only: buffers, such as batch statistics, rightly differ between ranks."""
    return _checksum_of(module.parameters())


def _states_for(module: torch.nn.Module, optimizers: Collection[Any]) -> list[list[torch.Tensor]]:
    """Each optimizer's tensors for it. ZeRO's inner optimizer rightly differs between ranks."""
    inner = [getattr(it, "optim", None) for it in optimizers]
    states = (
        [
            value
            for parameter in module.parameters()
            for value in optimizer.state.get(parameter, {}).values()
            if type(value) is torch.Tensor and value.layout is torch.strided
        ]
        for optimizer in optimizers
        if optimizer not in inner
    )
    return list(filter(None, states))


def _checksum_of(tensors: Iterable[torch.Tensor]) -> str:
    buffers, total = HostBuffers(), 0
    for tensor in tensors:
        local = getattr(tensor, "to_local", tensor.detach)()
        staging = Staging(buffers, [local])
        total = zlib.crc32(staging.part(local, read=True, write=False).data, total)
        staging.write_back()
    return f"{total:08x}"
