"""The user's model, optimizer and scheduler, as parts that can be compared and copied exactly."""

import contextlib
import io
import weakref
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist.features.together.schedule import Schedule
from nbdist.group.transport.staging import memory_of

_PER_DEVICE = ("fused", "foreach", "capturable")


@dataclass
class _EarlierPasses:
    count: int = 0  # A rank that joined since has begun fewer.
    before_first: Mapping[str, int] = field(default_factory=dict)  # The tensors' checksums.
    after_last: Mapping[str, int] = field(default_factory=dict)


_earlier: weakref.WeakKeyDictionary[torch.nn.Module, _EarlierPasses] = weakref.WeakKeyDictionary()
_ages: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


class Part(NamedTuple):
    checksum: int
    get: Callable[[], Any]
    put: Callable[[Any], None]

    def dump(self) -> bytes:
        file = io.BytesIO()
        torch.save(self.get(), file)
        return file.getvalue()

    def load(self, data: bytes) -> None:
        self.put(torch.load(io.BytesIO(data), map_location="cpu", weights_only=False))


def _tensor_part(tensor: Tensor) -> Part:
    def put(value: Tensor) -> None:
        if tensor.shape != value.shape:  # An observer's buffers grow as it sees data.
            tensor.resize_(value.shape)
        tensor.detach().copy_(value)

    checksum = zlib.crc32(memory_of(tensor.detach().cpu().contiguous()))
    return Part(checksum, partial(tensor.detach().to, "cpu", copy=True), put)


def changed_since(before: Mapping[str, int], parts: Mapping[str, Part]) -> set[str]:
    return {
        name for name, part in parts.items() if before.get(name, part.checksum) != part.checksum
    }


class Trainee:
    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduler: Any) -> None:
        self.model: torch.nn.Module = getattr(model, "_orig_mod", model)  # Under torch.compile.
        self.optimizer, self.schedule = optimizer, Schedule(optimizer, scheduler)
        self.earlier = _earlier.setdefault(self.model, _EarlierPasses())
        self.weights = {_plain(name): weight for name, weight in self.model.named_parameters()}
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
        self.earlier.after_last = {}
        self.schedule.begin_pass()

    def end_pass(self) -> None:
        """After Stop too, so that the next pass can tell which rank changed its model since."""
        if not self.earlier.after_last:
            with contextlib.suppress(RuntimeError):  # A broken card must not hide the first error.
                parts = self.tensor_parts()
                self.earlier.after_last = {name: it.checksum for name, it in parts.items()}

    def buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint would hold. The others are caches."""
        saved = self.model.state_dict(keep_vars=True)
        return {_plain(name): it for name, it in self.model.named_buffers() if name in saved}

    def tensor_parts(self) -> dict[str, Part]:
        return {name: _tensor_part(it) for name, it in (self.weights | self.buffers()).items()}

    def history_part(self) -> Part:
        """All else that a newcomer lacks. Each rank's optimizer is its own after that."""

        def get() -> tuple[Any, ...]:
            return self.earlier.count, type(self.optimizer).__name__, self.optimizer.state_dict()

        def put(history: tuple[Any, ...]) -> None:
            self.earlier.count, kind, state = history
            if kind == type(self.optimizer).__name__:
                for theirs, own in zip(
                    state["param_groups"], self.optimizer.param_groups, strict=False
                ):
                    theirs.update({key: own[key] for key in _PER_DEVICE if key in own})
                self.optimizer.load_state_dict(state)

        return Part(self.earlier.count, get, put)

    def schedule_part(self) -> Part:
        return Part(self.schedule.checksum(), self.schedule.get, self.schedule.put)

    def weight_not_finite(self) -> str:
        return next((name for name, it in self.trained.items() if not it.isfinite().all()), "")

    def buffers_with_nan(self) -> set[str]:
        """A mask may rightly hold infinities."""
        return {name for name, it in self.buffers().items() if it.isnan().any()}

    def clean_optimizer(self) -> None:
        self.model.zero_grad()
        for state in self.optimizer.state.values():
            for value in state.values():
                if isinstance(value, Tensor) and value.is_floating_point():
                    value.nan_to_num_(0, 0, 0)


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")
