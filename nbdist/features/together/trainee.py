"""The user's model, optimizer and scheduler, as parts that can be compared and copied exactly."""

import io
import warnings
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist.group.transport.staging import memory_of

_SAMPLED = 4096  # Values of each frozen weight. A frozen model can be too large to read each pass.
_PER_DEVICE = ("fused", "foreach", "capturable")
_SCHEDULED = ("lr", "momentum", "betas")

_passes: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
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


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(memory_of(tensor.detach().cpu().contiguous()))


def sampled_checksum(tensor: Tensor) -> int:
    return checksum(tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED | 1])


def _tensor_part(tensor: Tensor, measure: Callable[[Tensor], int]) -> Part:
    def put(value: Tensor) -> None:
        if tensor.shape != value.shape:  # An observer's buffers grow as it sees data.
            tensor.resize_(value.shape)
        tensor.detach().copy_(value)

    return Part(measure(tensor), partial(tensor.detach().to, "cpu", copy=True), put)


def position_of(scheduler: Any) -> int | None:
    """How often it has been stepped. A ChainedScheduler leaves the counting to its members."""
    counting = [scheduler, *getattr(scheduler, "_schedulers", ())]
    return next((it.last_epoch for it in counting if hasattr(it, "last_epoch")), None)


class Trainee:
    def __init__(self, model: torch.nn.Module, optimizer: Any, scheduler: Any) -> None:
        self.model: torch.nn.Module = getattr(model, "_orig_mod", model)  # Under torch.compile.
        self.optimizer, self.scheduler = optimizer, scheduler
        weights = {_plain(name): weight for name, weight in self.model.named_parameters()}
        self.trained = {name: it for name, it in weights.items() if it.requires_grad}
        self.frozen = {name: it for name, it in weights.items() if not it.requires_grad}
        self._first_position = self._steps_for_others = 0

    @property
    def passes(self) -> int:
        """How many this model has begun. A rank that joined since has fewer."""
        return _passes.get(self.model, 0)

    @property
    def age(self) -> int:
        """The steps that this rank's optimizer has taken in all passes."""
        return _ages.get(self.optimizer, 0)

    def count_step(self) -> None:
        _ages[self.optimizer] = self.age + 1

    def begin_pass(self) -> None:
        _passes[self.model] = self.passes + 1
        self._first_position = position_of(self.scheduler) or 0

    def buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint would hold. The others are caches."""
        saved = self.model.state_dict(keep_vars=True)
        return {_plain(name): it for name, it in self.model.named_buffers() if name in saved}

    def tensor_parts(self) -> dict[str, Part]:
        whole = self.trained | self.buffers()
        parts = {name: _tensor_part(it, checksum) for name, it in whole.items()}
        return parts | {
            name: _tensor_part(it, sampled_checksum) for name, it in self.frozen.items()
        }

    def history_part(self) -> Part:
        """All else that a newcomer lacks. Each rank's optimizer is its own after that."""

        def get() -> tuple[Any, ...]:
            kind = type(self.optimizer).__name__
            return self.passes, kind, self.optimizer.state_dict(), self._schedule()

        def put(history: tuple[Any, ...]) -> None:
            _passes[self.model], kind, state, schedule = history
            if kind == type(self.optimizer).__name__:
                for theirs, own in zip(
                    state["param_groups"], self.optimizer.param_groups, strict=False
                ):
                    theirs.update({key: own[key] for key in _PER_DEVICE if key in own})
                self.optimizer.load_state_dict(state)
            self._set_schedule(schedule)

        return Part(self.passes, get, put)

    def schedule_part(self) -> Part:
        """It differs only if a leaver's last news reached some ranks."""
        return Part(position_of(self.scheduler) or 0, self._schedule, self._set_schedule)

    def _schedule(self) -> tuple[Any, list[Any]] | None:
        groups = self.optimizer.param_groups
        settings = [{key: it[key] for key in _SCHEDULED if key in it} for it in groups]
        return (self.scheduler.state_dict(), settings) if self.scheduler else None

    def _set_schedule(self, schedule: tuple[Any, list[Any]] | None) -> None:
        if schedule:
            self.scheduler.load_state_dict(schedule[0])
            for group, settings in zip(self.optimizer.param_groups, schedule[1], strict=True):
                for key in settings.keys() & group.keys():
                    if isinstance(group[key], Tensor):
                        group[key].fill_(float(settings[key]))
                    else:
                        group[key] = settings[key]

    def own_scheduler_steps(self) -> int:
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            return 0  # Its steps need their rank's loss.
        return (position_of(self.scheduler) or 0) - self._first_position - self._steps_for_others

    def step_scheduler_for_others(self, total: int) -> None:
        if self._steps_for_others >= total:
            return
        with warnings.catch_warnings():  # This rank's optimizer may have yet to step.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            while self._steps_for_others < total:
                self.scheduler.step()
                self._steps_for_others += 1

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
