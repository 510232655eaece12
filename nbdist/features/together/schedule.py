"""The learning rate and its scheduler, kept at the place that all ranks' steps have reached."""

import warnings
import zlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from nbdist.features.together.notices import EXACT_REMEDY, say

_SCHEDULED = ("lr", "momentum", "betas")


def position_of(scheduler: Any) -> int | None:
    """How often it has been stepped. A ChainedScheduler leaves the counting to its members."""
    counting = [scheduler, *getattr(scheduler, "_schedulers", ())]
    return next((it.last_epoch for it in counting if hasattr(it, "last_epoch")), None)


def learning_rates(optimizer: Optimizer) -> str:
    """Rounded, because machines differ in the last digits of a cosine."""
    return ", ".join(f"{float(group.get('lr') or 0):.6g}" for group in optimizer.param_groups)


class Schedule:
    def __init__(self, optimizer: Optimizer, scheduler: Any) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self.own_steps = 0  # In this pass.
        self._first_position = self._position_before_batch = 0
        self._batch_kinds: set[bool] = set()  # Whether a batch stepped the scheduler.

    @property
    def position(self) -> int:
        return position_of(self.scheduler) or 0

    def checksum(self) -> int:
        if self.scheduler is None:
            return 0
        plateau = [getattr(self.scheduler, name, 0) for name in ("best", "num_bad_epochs")]
        return zlib.crc32(repr([self.position, learning_rates(self.optimizer), plateau]).encode())

    def get(self) -> tuple[Any, list[Any]] | None:
        groups = self.optimizer.param_groups
        settings = [{key: it[key] for key in _SCHEDULED if key in it} for it in groups]
        return (self.scheduler.state_dict(), settings) if self.scheduler else None

    def put(self, schedule: tuple[Any, list[Any]] | None) -> None:
        if schedule:
            self.scheduler.load_state_dict(schedule[0])
            for group, settings in zip(self.optimizer.param_groups, schedule[1], strict=False):
                for key in settings.keys() & group.keys():
                    if isinstance(group[key], Tensor):
                        group[key].fill_(float(settings[key]))
                    else:
                        group[key] = settings[key]

    def begin_pass(self) -> None:
        self._first_position = self.position

    def catch_up(self, others_steps: int, is_over: bool) -> None:
        """Call before each batch, and at the end of the pass."""
        if self._is_stepped_by_count():
            target = self._first_position + self.own_steps + others_steps
            if isinstance(self.scheduler, OneCycleLR):
                target = self._keep_within_cycle(target, is_over)
            self._step(target - self.position)
        self._position_before_batch = self.position

    def finish_batch(self) -> None:
        if not self._is_stepped_by_count():
            return
        steps = self.position - self._position_before_batch
        self.own_steps += steps
        self._batch_kinds.add(bool(steps))
        if len(self._batch_kinds) == 2:
            say(
                "The loop steps the scheduler after only some batches, as accumulation does. Each "
                "rank counts its own batches, so the schedule may end early or not reach its end. "
                + EXACT_REMEDY
            )

    def _is_stepped_by_count(self) -> bool:
        """A plateau's steps need their own rank's loss."""
        return self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau)

    def _keep_within_cycle(self, target: int, is_over: bool) -> int:
        """OneCycleLR raises past its end, so it is kept one step short while the loop may step."""
        end = self.scheduler.total_steps
        if target > end:
            say(
                f"The ranks together took more than the schedule's {end:,} steps. "
                "The further ones use its last learning rate."
            )
        target = min(target, end if is_over else end - 1)
        if self.position > target:
            self.scheduler.last_epoch = target - 1
        return target

    def _step(self, count: int) -> None:
        if count > 0:
            with warnings.catch_warnings():  # This rank's optimizer may have yet to step.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(count):
                    self.scheduler.step()
