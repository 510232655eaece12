"""What is kept about one model, whatever its kind."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from nbdist.protocol.reports import ModelState, ModelUse

Event = Literal["inference", "forward", "unsynced forward", "backward"]


class ModelWatch(ABC):
    """It never holds its model, so that `del model` frees it."""

    is_replicated = False  # Whether several ranks hold copies of it that must stay equal.

    def __init__(self, origin: str, ranks: Sequence[int], tensors: Iterable[torch.Tensor]) -> None:
        # Models that share a key are repaired together, which is safe. One model under two keys
        # would be repaired on only some ranks.
        self.origin = origin
        self._trail: int | None = None
        self._lay_out(ranks, tensors)

    def _lay_out(self, ranks: Sequence[int], tensors: Iterable[torch.Tensor]) -> None:
        self._layout = zlib.crc32(repr([ranks, [tuple(at.shape) for at in tensors]]).encode())
        self._holders = len(ranks)

    @property
    def key(self) -> str:
        return f"{self.origin}/{self._layout:08x}"

    def note(self, event: Event) -> None:
        self._trail = zlib.crc32(event.encode(), self._trail or 0)

    def end_cell(self, model: Any) -> ModelUse | None:
        trail, self._trail = self._trail, None
        if trail is None:
            return None
        return ModelUse(self.key, self._holders, trail, self.state_after_cell(model))

    @abstractmethod
    def state_after_cell(self, model: Any) -> ModelState: ...

    @abstractmethod
    def repair(self, model: Any, drop_gradients: bool) -> None:
        """If this raises, the model refuses to train."""

    def repair_unasked(self, model: Any) -> None:
        """The ranks have changed, so nothing is known of this model's other copies."""
        self.repair(model, drop_gradients=False)

    def leave(self, model: Any, group: object) -> None:  # noqa: B027
        """This default group is ending."""

    def join(self, model: Any, group: Any) -> None:  # noqa: B027
        """This is the new default group."""

    def module_of(self, model: Any) -> torch.nn.Module:
        return model
