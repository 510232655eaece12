"""What a LightningModule's step does besides its gradients, recorded for all ranks to repeat."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
from torch import Tensor
from torch.nn import Module

from nbdist.features.together.notices import say

_MODULES_OWN = {*vars(Module()), "_current_fx_name", "_metric_attributes", "_trainer"}
_COUNTER_BYTES = 2**20  # A larger array is taken for data, and is not read at each step.


@dataclass
class Effects:
    calls: list[tuple[str, str, Any, Any]] = field(default_factory=list)  # A module, its method.
    appended: dict[str, list[Any]] = field(default_factory=dict)  # By the list's name.

    def replay(self, module: Any) -> None:
        for owner, method, args, kwargs in self.calls:
            if method == "log":
                before, module._current_fx_name = module._current_fx_name, owner
                args = [_resolved(module, it) for it in args]
                module.log(*args, **{key: _resolved(module, it) for key, it in kwargs.items()})
                module._current_fx_name = before
            else:
                getattr(module.get_submodule(owner), method)(*args, **kwargs)
        for name, items in self.appended.items():
            getattr(module, name).extend(items)


@dataclass
class _MetricName:
    name: str


def _resolved(module: Module, value: Any) -> Any:
    return module.get_submodule(value.name) if isinstance(value, _MetricName) else value


@contextlib.contextmanager
def recording(module: Any) -> Iterator[Effects]:
    """Calls of `self.log` and of torchmetrics, and items added to lists. All are then undone."""
    from torchmetrics import Metric, MetricCollection

    effects, depth = Effects(), 0
    names = {id(it): name for name, it in module.named_modules()}
    metrics = [it for it in module.modules() if isinstance(it, Metric | MetricCollection)]
    lists = {name: len(it) for name, it in vars(module).items() if type(it) is list}

    def log(*args: Any, **kwargs: Any) -> None:
        def named(value: Any) -> Any:
            return _MetricName(names[id(value)]) if isinstance(value, Metric) else value

        keywords = {key: named(it) for key, it in kwargs.items()}
        effects.calls.append((module._current_fx_name, "log", list(map(named, args)), keywords))

    def call(metric: Any, method: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth:
            effects.calls.append((names[id(metric)], method, args, kwargs))
        depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            depth -= 1

    with contextlib.ExitStack() as undo:
        for metric in metrics:
            if isinstance(metric, Metric):
                states = {n: _copied(it) for n, it in metric.metric_state.items()}
                undo.callback(vars(metric).update, states, _update_count=metric._update_count)
            for method in ("update", "forward", "reset"):
                recorder = functools.partial(call, metric, method, getattr(metric, method))
                undo.enter_context(_shadowed(metric, method, recorder))
        undo.enter_context(_shadowed(module, "log", log))
        marks = _marks(module)
        try:
            yield effects
        finally:
            for name, length in lists.items():
                if type(items := getattr(module, name)) is list and items[length:]:
                    effects.appended[name] = items[length:]
                    del items[length:]
        for name in sorted(name for name, it in _marks(module).items() if it != marks.get(name)):
            say(
                f"A step changes `self.{name}`, and each rank's copy sees only its own batches. "
                "Use self.log, a torchmetrics metric or a list, which all ranks get whole."
            )


def _copied(state: Any) -> Any:
    return state.detach().clone() if isinstance(state, Tensor) else copy.copy(state)


@contextlib.contextmanager
def _shadowed(owner: object, name: str, value: Callable[..., Any]) -> Iterator[None]:
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if before:
            vars(owner)[name] = before


def _marks(module: Module) -> dict[str, Any]:
    """Something that changes with each plain attribute and buffer."""

    def mark(value: Any, is_attribute: bool = False) -> Any:
        if isinstance(value, Tensor):
            return id(value), 0 if value.is_inference() else value._version
        if isinstance(value, dict):
            return [mark(it) for it in value.values()]
        if isinstance(value, list | set):
            return len(value)
        if isinstance(value, numpy.ndarray | numpy.generic):
            return value.tobytes() if value.nbytes <= _COUNTER_BYTES else id(value)
        if isinstance(value, int | float | str):
            return repr(value)
        fields = getattr(value, "__dict__", {}) if is_attribute else {}  # Such as a meter's.
        return [mark(it) for it in fields.values() if not isinstance(it, dict)]

    attributes = vars(module) | module._buffers
    return {name: mark(it, True) for name, it in attributes.items() if name not in _MODULES_OWN}
