"""Follows DistributedDataParallel models through their passes, and renews their reducers.

A repair only silences the reducer. The fresh one is made by the next forward pass that trains:
the failed cell's memory is free by then, and an error reaches the user.
"""

import functools
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel, distributed

from nbdist.errors import CollectiveMismatch, NbdistError, describe
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.models import reducer
from nbdist.group.models.registry import Models
from nbdist.group.models.watched_model import ModelWatch
from nbdist.group.torch_autograd import after_backward
from nbdist.group.torch_internals import hidden_from_dynamo, relying_on_torch
from nbdist.patches import Patches
from nbdist.protocol.reports import ModelState, ModelUse


@hidden_from_dynamo
class DdpWatch(ModelWatch):
    def __init__(self, model: Any, parameters: list[torch.Tensor], models: Models) -> None:
        ranks = dist.get_process_group_ranks(model.process_group)
        super().__init__("", ranks, model.module.parameters())
        self.ranks, self.is_replicated = tuple(ranks), len(ranks) > 1
        self.install_hook: reducer.HookInstaller | None = None
        self._awaits_group = False  # It was on the default group, which has ended.
        self._models = models
        self._state: ModelState = "whole"
        self._is_predicting = False  # Apart from `_state`, which a prediction does not mend.
        self._is_stale = False
        self._has_trained_in_cell = False
        self._unconfirmed: tuple[Any, int] | None = None  # A fresh reducer's group and contents.
        self._mark = object()
        self.cover(model, parameters)

    def cover(self, model: Any, parameters: list[torch.Tensor]) -> None:
        """Remember what the reducer was made for."""
        self._covered = {id(at): weakref.ref(at) for at in parameters}
        for parameter in parameters:
            _accumulator_notes(parameter)[self._mark] = True
        self._note_frozen(model)

    def _note_frozen(self, model: Any) -> None:
        self._left_out = [
            weakref.ref(at)
            for at in model.module.parameters()
            if not at.requires_grad and not self._covers(at)
        ]

    def _covers(self, parameter: torch.Tensor) -> bool:
        reference = self._covered.get(id(parameter))
        return reference is not None and reference() is parameter

    def end_cell(self, model: Any) -> ModelUse | None:
        self._has_trained_in_cell = False
        return super().end_cell(model)

    def state_after_cell(self, model: Any) -> ModelState:
        is_cut = self._is_predicting and self._state != "cut backward"
        return "cut forward" if is_cut else self._state

    def repair(self, model: Any, drop_gradients: bool) -> None:
        self._is_stale, self._is_predicting, self._state = True, False, "whole"
        if drop_gradients:
            model.zero_grad()
        reducer.silence(model)

    def leave(self, model: Any, group: object) -> None:
        if model.process_group is group:
            self._awaits_group = not hasattr(model, "device_mesh")

    def join(self, model: Any, group: dist.ProcessGroup) -> None:
        if not self._awaits_group:
            return
        self._awaits_group, self.origin = False, ""  # A new rank knows nothing of earlier cells.
        self.ranks, self.is_replicated = tuple(range(group.size())), group.size() > 1
        self._lay_out(list(self.ranks), model.module.parameters())
        self.repair(model, drop_gradients=False)
        reducer.change_group(model, group)

    def renew(self, model: Any) -> None:
        """Give the model a fresh reducer. Until that has succeeded, it does not train."""
        self._is_stale = True
        # With find_unused_parameters, each rank may freeze and thaw what it likes.
        keeps = model.find_unused_parameters or not reducer.trained_parameters(model)
        frozen = [at for at in model.module.parameters() if keeps and self._covers(at)]
        with held_interrupts:
            try:
                reducer.renew(model, frozen, self.install_hook)
            except Exception as error:
                raise NbdistError(_refusal(error)) from None
            covered = [self._covers(at) for at in model.module.parameters()]
            self._unconfirmed = model.process_group, zlib.crc32(bytes(covered))
            self._is_stale = False

    def _has_changed(self, model: Any) -> bool:
        """Whether the reducer would miss a gradient, or wait for one that never comes."""
        is_first, self._has_trained_in_cell = not self._has_trained_in_cell, True
        if not is_first and not any(getattr(at(), "requires_grad", False) for at in self._left_out):
            return False
        trained = reducer.trained_parameters(model)
        self._note_frozen(model)
        if not all(self._covers(at) and self._mark in _accumulator_notes(at) for at in trained):
            return True
        # Within a cell, an earlier forward pass may still owe the frozen ones their gradients.
        may_shrink = is_first and not model.find_unused_parameters
        return may_shrink and 0 < len(trained) < len(self._covered)

    def before_forward(self, model: Any) -> None:
        trains = torch.is_grad_enabled()
        if self._models.is_at_work():
            synced = model.require_backward_grad_sync
            self.note("inference" if not trains else "forward" if synced else "unsynced forward")
        self._is_predicting = not trains
        if not trains:
            return
        self._state = "cut forward"
        if self._has_changed(model) or self._is_stale:
            self.renew(model)

    def after_forward(self, model: Any, outputs: list[torch.Tensor]) -> None:
        if not torch.is_grad_enabled():
            self._is_predicting = False
            return
        nodes = [node for output in outputs if (node := output.grad_fn)]
        # Under `join`, ranks that have run out of data would not answer.
        confirms = model.require_backward_grad_sync and not model._join_config.enable
        hook = functools.partial(self._before_backward, self._models.is_at_work(), confirms)
        for node in nodes:
            node.register_prehook(hook)
        # A static graph learns from its first backward pass, and counts on one per forward pass.
        self._state = "fragile" if nodes and model.static_graph else "whole"

    def _before_backward(self, is_for_cell: bool, confirms: bool, _: object) -> None:
        if self._is_stale:
            raise NbdistError(
                "These gradients would not be averaged over the ranks: the DDP model was reset "
                "after a failed cell, and has had no forward pass since. Run that again first."
            )
        if self._state != "cut backward":
            if is_for_cell:
                self.note("backward")
            self._state = "cut backward"
            after_backward(self._queue_the_end)
        if confirms and self._unconfirmed:
            _confirm_renewal(*self._unconfirmed)
            self._unconfirmed = None

    def _queue_the_end(self) -> None:
        after_backward(self._after_backward)  # Behind the reducer's own callback.

    def _after_backward(self) -> None:
        self._state = "whole"


def _uses_python_reducer(model: Any) -> bool:
    """That one keeps no state, and is there to be compiled whole."""
    return getattr(model, "_use_python_reducer", False)


def _accumulator_notes(parameter: torch.Tensor) -> Any:
    """A reducer hooks into this node, which torch replaces when the device or the dtype changes."""
    return get_gradient_edge(parameter).node.metadata


def _confirm_renewal(group: dist.ProcessGroup, contents: int) -> None:
    """An old reducer and a fresh one can have buckets of one size, in different orders."""
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    mine = torch.tensor([contents], device=device)
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    try:
        dist.all_gather(everyone, mine, group)
        agreed = all(other.item() == contents for other in everyone)
    except CollectiveMismatch:
        agreed = False
    if not agreed:
        raise NbdistError(
            "This DDP model's parameters were frozen, moved or replaced on only some ranks, so no "
            "gradient was averaged. Make them alike on all ranks, and run the cell again."
        )


def _refusal(error: Exception) -> str:
    remedy = (
        "Free some memory on this card (`del` large tensors), then run the cell again."
        if isinstance(error, torch.OutOfMemoryError)
        else "Wrap it again on all ranks: `model = DistributedDataParallel(model.module)`."
    )
    return (
        "This DDP model does not train, because it could not be set up again to average its "
        f"gradients ({describe(error).strip().rstrip('.')}). Its weights are unharmed. {remedy}"
    )


def watch_ddp(patches: Patches, models: Models) -> None:
    """Put a `DdpWatch` into `models` for each DDP model that is made or copied."""
    watches: Any = models.watches
    original: dict[str, Any] = {}
    with relying_on_torch(reducer.PURPOSE):
        find_tensors, never_compiled = distributed._find_tensors, torch._disable_dynamo

    @hidden_from_dynamo
    class DdpMethods:
        def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
            original["__init__"](model, *args, **kwargs)
            # Only wrapping is done by all ranks together. A copy is known by its layout alone.
            if (watch := watches.get(model)) and kwargs.get("init_sync", True):
                watch.origin = models.new_origin(watch.ranks)

        def _ddp_init_helper(model: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
            original["_ddp_init_helper"](model, parameters, *args, **kwargs)
            if watch := watches.get(model):
                watch.cover(model, parameters)
            elif not _uses_python_reducer(model):
                watches[model] = DdpWatch(model, parameters, models)

        def _pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = original["_pre_forward"] if _uses_python_reducer(model) else pre_forward
            return run(model, *args, **kwargs)

        def _post_forward(model: Any, output: Any) -> Any:
            run = original["_post_forward"] if _uses_python_reducer(model) else post_forward
            return run(model, output)

        def register_comm_hook(model: Any, state: object, hook: Any) -> None:
            watch = with_reducer(model)
            original["register_comm_hook"](model, state, hook)
            if watch:
                watch.install_hook = reducer.latest_python_hook(model)

        def _register_builtin_comm_hook(model: Any, comm_hook_type: Any) -> None:
            watch = with_reducer(model)
            original["_register_builtin_comm_hook"](model, comm_hook_type)
            if watch:
                watch.install_hook = reducer.builtin_hook(comm_hook_type)

    @never_compiled
    def pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (watch := watches.get(model)):
            return original["_pre_forward"](model, *args, **kwargs)
        watch.before_forward(model)
        try:
            return original["_pre_forward"](model, *args, **kwargs)
        except RuntimeError:
            watch.note("forward")  # Whichever thread asked, this reducer needs a repair.
            raise

    @never_compiled
    def post_forward(model: Any, output: Any) -> Any:
        output = original["_post_forward"](model, output)
        if watch := watches.get(model):
            watch.after_forward(model, list(find_tensors(output)))
        return output

    def with_reducer(model: Any) -> Any:
        if (watch := watches.get(model)) and model.reducer is None:
            watch.renew(model)
        return watch

    with relying_on_torch(reducer.PURPOSE):
        for name, replacement in vars(DdpMethods).items():
            if callable(replacement):
                original[name] = patches.set(DistributedDataParallel, name, replacement)
