"""Follows FSDP2 models through their passes, and resets them. This is where its private parts are.

A model stands here for the state that `fully_shard` gave its root module.
"""

import weakref
from typing import Any

import torch
from torch.distributed import _composable_state

from nbdist.errors import NbdistError, describe
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.models.registry import Models
from nbdist.group.models.watched_model import Event, ModelWatch
from nbdist.group.outdated import check_current
from nbdist.group.torch_internals import hidden_from_dynamo, relying_on_torch
from nbdist.patches import Patches
from nbdist.protocol.reports import ModelState

_PURPOSE = "recover an FSDP2 model"


class FsdpWatch(ModelWatch):
    def __init__(self, root: Any, origin: str) -> None:
        groups = _groups(root)
        self._mesh = groups[0].mesh_info.mesh if groups else None
        ranks = self._mesh.mesh.flatten().tolist() if self._mesh else []
        super().__init__(origin, ranks, [at.sharded_param for at in _parameters(root)])
        self._needs_reset = False
        self.is_for_cell = False  # Whether the latest forward pass was the cell's own.

    def module_of(self, model: Any) -> torch.nn.Module:
        return model._modules[0]

    def state_after_cell(self, model: Any) -> ModelState:
        try:
            state = _state_of(model)
        except AttributeError:  # torch has changed. If the cell failed, the repair will say so.
            return "fragile"
        # Even if no repair is asked for, as after a widget's callback.
        self._needs_reset |= state not in ("whole", "fragile")
        return state

    def repair(self, model: Any, drop_gradients: bool) -> None:
        self._needs_reset = True
        try:
            with held_interrupts, relying_on_torch(_PURPOSE):
                _reset(model, drop_gradients)
                self._needs_reset = False
        except Exception as error:
            cause = describe(error).strip().rstrip(".")
            raise NbdistError(
                f"This FSDP2 model was left in mid-step, and would compute wrong numbers ({cause})"
                ". Its weights are unharmed. On all ranks, keep `weights = model.state_dict()`, "
                "build and shard the model again, and run `model.load_state_dict(weights)`."
            ) from None

    def repair_unasked(self, model: Any) -> None:
        if self._needs_reset or _can_reset(model):
            self.repair(model, drop_gradients=False)

    def before_pass(self, model: Any) -> None:
        check_current(self._mesh)
        if self._needs_reset:
            self.repair(model, drop_gradients=False)


def _groups(root: Any) -> list[Any]:
    groups: list[Any] = []
    for state in root._state_ctx.all_states:
        several = getattr(state, "_fsdp_param_groups", None)  # Earlier torch has one, or None.
        groups += filter(None, [state._fsdp_param_group] if several is None else several)
    return groups


def _parameters(root: Any) -> list[Any]:
    return [parameter for group in _groups(root) for parameter in group.fsdp_params]


def _state_of(root: Any) -> ModelState:
    context = root._state_ctx
    stages = {part._training_state.name for part in (*context.all_states, *_groups(root))}
    if context.post_backward_final_callback_queued or stages - {"IDLE", "FORWARD"}:
        return "cut backward"
    if context.iter_forward_root is not None or "FORWARD" in stages:
        return "cut forward"
    return "fragile" if any(map(_hides_gradient, _parameters(root))) else "whole"


def _hides_gradient(parameter: Any) -> bool:
    """Gradients that wait to be reduced are out of `zero_grad`'s reach."""
    whole = getattr(parameter, "_unsharded_param", None)
    return parameter.unsharded_accumulated_grad is not None or (
        whole is not None and whole.grad is not None
    )


def _can_reset(root: Any) -> bool:
    return hasattr(root._modules[0], "reset_iter_state")


def _reset(root: Any, drop_gradients: bool) -> None:
    _state_of(root)  # Raises if torch keeps its state in another way.
    # torch's reset misses these: gradients on their way, and a group that was half unsharded.
    for parameter in _parameters(root):
        if "unsharded_accumulated_grad" in vars(parameter):  # From 2.15, a view of the next.
            parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
        if drop_gradients:
            parameter.sharded_param.grad = None
        parameter.to_sharded()
    if not _can_reset(root):
        raise NbdistError(f"torch {torch.__version__} cannot reset it, as torch 2.13 can")
    for group in _groups(root):
        if group._all_gather_result and group._all_gather_result.all_gather_work:
            group._all_gather_result = None  # It ended with its cell; waiting would raise.
    kept = [(at.sharded_param, at.sharded_param.grad) for at in _parameters(root)]
    root._modules[0].reset_iter_state()
    for shard, gradient in kept:  # Later torch drops even those of a complete backward pass.
        shard.grad = gradient


def watch_fsdp(patches: Patches, models: Models) -> None:
    """Put an `FsdpWatch` into `models` for each FSDP2 model, at its first forward pass."""
    origins: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
    watches: Any = models.watches
    original: dict[str, Any] = {}
    with relying_on_torch(_PURPOSE):
        never_compiled = torch._disable_dynamo

    @never_compiled
    def before(state: Any, event: Event) -> None:
        with relying_on_torch(_PURPOSE):
            initialize = state._lazy_init if state._is_root is None else None
        if initialize:
            with held_interrupts:  # torch would take half of it for all of it.
                initialize()
        with relying_on_torch(_PURPOSE):
            root = next(iter(state._state_ctx.all_states), state)
            if root not in watches:
                watches[root] = FsdpWatch(root, origins.get(root, ""))
        watch = watches[root]
        watch.before_pass(root)
        if event != "backward":
            watch.is_for_cell = models.is_at_work()
        if watch.is_for_cell:
            watch.note(event)

    @hidden_from_dynamo
    class FsdpMethods:
        def _pre_forward(state: Any, *args: Any, **kwargs: Any) -> Any:
            before(state, "forward" if torch.is_grad_enabled() else "inference")
            return original["_pre_forward"](state, *args, **kwargs)

        def _pre_backward(state: Any, *args: Any, **kwargs: Any) -> Any:
            before(state, "backward")
            return original["_pre_backward"](state, *args, **kwargs)

    # FSDP takes a second to import, so its class is patched when the first of its states is made.
    def on_new_state(state: Any) -> None:
        kind = next((at for at in type(state).__mro__ if at.__name__ == "FSDPState"), None)
        if kind is None:
            return
        origins[state] = models.new_origin(kind)
        with relying_on_torch(_PURPOSE):
            for name, replacement in vars(FsdpMethods).items():
                if callable(replacement) and name not in original:
                    original[name] = patches.set(kind, name, replacement)

    with relying_on_torch(_PURPOSE):
        patches.set(_composable_state._State, "__init__", on_new_state)
