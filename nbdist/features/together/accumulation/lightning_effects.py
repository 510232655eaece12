"""What a LightningModule's step does besides its gradients, recorded for all ranks to repeat."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module

from nbdist.features.together.accumulation.attributes import AttributeWatch, Change, shadowed

_STEPS = ("training_step", "validation_step", "test_step", "forward")
_HOOKS = ("on_before_backward", "backward", "on_after_backward")
_LIGHTNINGS_OWN = ("log", "_current_fx_name", "_metric_attributes", "_trainer")


def watch(module: Module) -> AttributeWatch:
    return AttributeWatch(module, (*_STEPS, *_HOOKS), _LIGHTNINGS_OWN)


@dataclass
class Effects:
    calls: list[tuple[str, str, Any, Any]] = field(default_factory=list)  # A module, its method.
    changes: list[Change] = field(default_factory=list)

    def replay(self, module: Any, attributes: AttributeWatch) -> None:
        for owner, method, args, kwargs in self.calls:
            if method == "log":
                before, module._current_fx_name = module._current_fx_name, owner
                args = [_resolved(module, it) for it in args]
                module.log(*args, **{key: _resolved(module, it) for key, it in kwargs.items()})
                module._current_fx_name = before
            else:
                getattr(module.get_submodule(owner), method)(*args, **kwargs)
        attributes.replay(self.changes)


@dataclass
class _MetricName:
    name: str


def _resolved(module: Module, value: Any) -> Any:
    return module.get_submodule(value.name) if isinstance(value, _MetricName) else value


@contextlib.contextmanager
def recording(module: Any, attributes: AttributeWatch) -> Iterator[Effects]:
    """Calls of `self.log` and of torchmetrics, and changes to attributes. All are then undone."""
    from torchmetrics import Metric, MetricCollection

    effects, depth = Effects(), 0
    names = {id(it): name for name, it in module.named_modules()}
    metrics = [it for it in module.modules() if isinstance(it, Metric | MetricCollection)]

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
                undo.enter_context(shadowed(metric, method, recorder))
        undo.enter_context(shadowed(module, "log", log))
        with attributes.recording() as effects.changes:
            yield effects


def _copied(state: Any) -> Any:
    return state.detach().clone() if isinstance(state, Tensor) else copy.copy(state)
