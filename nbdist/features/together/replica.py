"""The user's model, optimizer and scheduler, as parts that can be compared and copied exactly."""

import contextlib
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nbdist.features.together.schedule import Schedule
from nbdist.group.models import training_state
from nbdist.group.models.training_state import StatePart


@dataclass
class _EarlierPasses:
    count: int = 0  # A rank that joined since has begun fewer.
    before_first: Mapping[str, int] = field(default_factory=dict)  # The tensors' checksums.
    after_last: Mapping[str, int] = field(default_factory=dict)
    dealt_steps: int = 0  # Of the last one. A rank that was stopped while it caught up has fewer.


_earlier: weakref.WeakKeyDictionary[torch.nn.Module, _EarlierPasses] = weakref.WeakKeyDictionary()
_ages: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def changed_since(before: Mapping[str, int], parts: Mapping[str, StatePart]) -> set[str]:
    return {
        name for name, part in parts.items() if before.get(name, part.checksum) != part.checksum
    }


class ModelReplica:
    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduler: Any) -> None:
        self.model: torch.nn.Module = getattr(model, "_orig_mod", model)  # Under torch.compile.
        self.optimizer, self.schedule = optimizer, Schedule(optimizer, scheduler)
        self.earlier = _earlier.setdefault(self.model, _EarlierPasses())
        self.weights = training_state.weights(self.model)
        self.frozen = {name: it for name, it in self.weights.items() if not it.requires_grad}

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: it for name, it in self.weights.items() if name not in self.frozen}

    @property
    def age(self) -> int:
        """The steps that this rank's optimizer has taken in all passes."""
        return _ages.get(self.optimizer, 0)

    def count_step(self) -> None:
        _ages[self.optimizer] = self.age + 1

    def keep_frozen(self, names: Collection[str]) -> None:
        self.frozen = {name: it for name, it in self.frozen.items() if name in names}

    def begin_pass(self, agreed: Mapping[str, int]) -> None:
        self.earlier.count += 1
        self.earlier.before_first = self.earlier.before_first or agreed
        self.earlier.after_last, self.earlier.dealt_steps = {}, 0
        self.schedule.begin_pass()

    def end_pass(self) -> None:
        """After Stop too, so that the next pass can tell which rank changed its model since."""
        if not self.earlier.after_last:
            with contextlib.suppress(RuntimeError):  # A broken card must not hide the first error.
                self.earlier.after_last = training_state.checksums(self.trained | self.buffers())

    def buffers(self) -> dict[str, Tensor]:
        return training_state.buffers(self.model)

    def tensor_parts(self) -> dict[str, StatePart]:
        return training_state.tensor_parts(self.weights | self.buffers())

    def history_part(self) -> StatePart:
        """All else that a newcomer lacks. Each rank's optimizer is its own after that."""

        def get() -> tuple[Any, ...]:
            return self.earlier.count, type(self.optimizer).__name__, self.optimizer.state_dict()

        def put(history: tuple[Any, ...]) -> None:
            self.earlier.count, kind, state = history
            if kind == type(self.optimizer).__name__:
                training_state.load_state(self.optimizer, state)

        return StatePart(self.earlier.count, get, put)

    def schedule_part(self) -> StatePart:
        return StatePart(self.schedule.checksum(), self.schedule.get, self.schedule.put)

    def weight_not_finite(self) -> str:
        return next((name for name, it in self.trained.items() if not it.isfinite().all()), "")

    def untrained_with_nan(self) -> set[str]:
        """Buffers and frozen weights. A mask may rightly hold infinities."""
        return {
            name
            for name, tensor in (self.frozen | self.buffers()).items()
            if any(it.isnan().any() for it in training_state.dense_parts(tensor))
        }

    def clean_optimizer(self) -> None:
        self.model.zero_grad()
        for state in self.optimizer.state.values():
            for value in state.values():
                if isinstance(value, Tensor) and value.is_floating_point():
                    value.nan_to_num_(0, 0, 0)
