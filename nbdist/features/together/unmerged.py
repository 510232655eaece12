"""Naming what the loop changes beside the model: each rank's copy follows its own steps alone."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from nbdist.features.together.notices import EXACT_REMEDY, say
from nbdist.features.together.replica import ModelReplica
from nbdist.features.together.schedule import learning_rates
from nbdist.group.models.training_state import buffers

_DEPTH = 2  # As far as `self.ema.module`.
_MEMBERS = 64  # Of a list or a dict, which may be a whole dataset.
_SAMPLED = 16  # Values of each tensor.


def variables_of(frame: FrameType | None) -> dict[str, Any]:
    """Those of a frame and of its callers, as far as the cell."""
    found: dict[str, Any] = {}
    while frame:
        found = {**frame.f_locals, **found}
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return found


def _reachable(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each object once, by its shortest name."""
    queue = deque((name, it, 0) for name, it in variables.items() if not name.startswith("_"))
    seen = set()
    while queue:
        name, value, depth = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            if depth < _DEPTH:
                queue.extend((name + step, it, depth + 1) for step, it in _members(value))


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)  # `isinstance` would wake a lazy proxy.
    if kind is dict:
        return [(f"[{key!r}]", it) for key, it in islice(value.copy().items(), _MEMBERS)]
    if kind in (list, tuple):
        return [(f"[{index}]", it) for index, it in enumerate(value[:_MEMBERS])]
    if issubclass(kind, Module | ModuleType | type) or not kind.__dictoffset__:
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__").copy()
    except AttributeError:  # Some built-in types hide it, such as asyncio's futures.
        return []
    return [(f".{key}", it) for key, it in attributes.items()]


def _tensors(holder: Any) -> list[Tensor]:
    if isinstance(holder, Module):
        members = [*holder.parameters(), *buffers(holder).values()]
    else:
        members = list(holder.values() if isinstance(holder, dict) else holder)
    return [
        it
        for it in members
        if type(it) in (Tensor, Parameter)
        and it.layout is torch.strided
        and not (it.is_meta or it.is_nested or it.is_quantized)
        and it.untyped_storage().nbytes()
    ]


class UnmergedWatch:
    """Watches the modules, and the copies of the weights, that the loop's variables lead to."""

    def __init__(self, replica: ModelReplica, variables: Mapping[str, Any]) -> None:
        self._replica = replica
        own = _tensors(replica.model)
        self._own_addresses = {it.data_ptr() for it in own}
        self._known = {id(it) for it in (*replica.weights.values(), *own)}
        self._watched: dict[str, tuple[Any, str]] = {}
        self._rates: dict[int, tuple[str, int]] = {}  # By optimizer, as its last step left them.
        self._batches = 0
        shapes = [weight.shape for weight in replica.trained.values()]
        for name, value in _reachable(variables):
            is_like_a_model = issubclass(type(value), Module) or _copies(value, shapes, len(own))
            if is_like_a_model and (ids := {id(it) for it in _tensors(value)} - self._known):
                self._known |= ids
                self._watched[name] = value, self._sample(value)

    def _sample(self, holder: Any) -> str:
        others = (it for it in _tensors(holder) if it.data_ptr() not in self._own_addresses)
        return repr(
            [it.detach().reshape(-1)[:: it.numel() // _SAMPLED | 1].tolist() for it in others]
        )

    def finish_batch(self) -> None:
        self._batches += 1
        if self._batches.bit_count() == 1:  # At once, and then ever more seldom.
            self.check()

    def check(self) -> None:
        for name, (holder, sample) in list(self._watched.items()):
            if self._sample(holder) != sample:
                del self._watched[name]
                _say_not_merged(f"`{name}` changes in the loop, and is")

    def before_step(self, optimizer: Optimizer) -> None:
        now = self._rate_and_position(optimizer)
        rates, position = self._rates.get(id(optimizer), now)
        if rates != now[0] and position == now[1]:
            say(
                "The loop changes a learning rate, and not by a plain step of the scheduler that "
                "nbdist.together was given. So the rate follows each rank's own steps alone. "
                f"Pass the scheduler after the optimizer. {EXACT_REMEDY}"
            )
        if optimizer is not self._replica.optimizer and any(
            isinstance(it, Parameter) and it.grad is not None and id(it) not in self._known
            for group in optimizer.param_groups
            for it in group["params"]
        ):
            _say_not_merged(
                f"The weights that the loop's other {type(optimizer).__name__} trains are"
            )

    def after_step(self, optimizer: Optimizer) -> None:
        """Some optimizers set their own rate."""
        self._rates[id(optimizer)] = self._rate_and_position(optimizer)

    def _rate_and_position(self, optimizer: Optimizer) -> tuple[str, int]:
        is_scheduled = optimizer.param_groups is self._replica.optimizer.param_groups
        return learning_rates(optimizer), self._replica.schedule.position if is_scheduled else 0


def _copies(value: Any, shapes: list[torch.Size], most: int) -> bool:
    """Whether it is a list or a dict with a tensor for each weight, as a handmade average is."""
    if not (issubclass(type(value), dict | list) and len(shapes) <= len(value) <= 2 * most):
        return False
    return {it.shape for it in _tensors(value)}.issuperset(shapes)


def _say_not_merged(subject: str) -> None:
    say(
        f"{subject} not merged: each rank's copy follows its own steps alone. Give nbdist.together "
        f"a torch.nn.ModuleList of all that the loop changes. {EXACT_REMEDY}"
    )
