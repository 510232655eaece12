"""The user's loader, with its collation and its workers, made to load the batches of one hand."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

_persistent: weakref.WeakKeyDictionary[DataLoader[Any], "BatchLoader"] = weakref.WeakKeyDictionary()


def _sampler_name(loader: DataLoader[Any]) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def list_batches(loader: DataLoader[Any]) -> list[Any]:
    """The indices of each batch of one pass, shuffled as the loader would."""
    return list(getattr(loader, _sampler_name(loader)))


class _Requests:
    """A sampler that runs ahead through the hand. Asking for a batch does not yet claim it."""

    def __init__(self) -> None:
        self.order: list[Any] = []
        self.coming: Callable[[int], list[int]] = lambda count: []
        self.wanted: list[int] = []
        self.asked: deque[int] = deque()

    def __iter__(self) -> Iterator[Any]:
        while True:
            ahead = [*self.wanted, *self.coming(len(self.asked) + 1)]
            batch = next((batch for batch in ahead if batch not in self.asked), None)
            if batch is None:
                return
            self.asked.append(batch)
            yield self.order[batch]


class BatchLoader:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._requests = _Requests()
        self._loader = copy.copy(loader)
        # The hand can run out and be refilled, and starting workers takes seconds on Windows.
        vars(self._loader).update(
            {_sampler_name(loader): self._requests},
            persistent_workers=loader.num_workers > 0,
            in_order=True,
            generator=None,  # It would give every rank's workers the same seeds.
            _iterator=None,
        )
        self._batches: Iterator[Any] = iter(())

    @classmethod
    def of(
        cls, loader: DataLoader[Any], order: list[Any], coming: Callable[[int], list[int]]
    ) -> "BatchLoader":
        """`coming(n)` gives the next n batches of the hand. Workers end with their loader."""
        batch_loader = _persistent.get(loader) or cls(loader)
        if loader.persistent_workers:
            _persistent[loader] = batch_loader
        batch_loader._requests.order, batch_loader._requests.coming, batch_loader._batches = (
            order,
            coming,
            iter(()),
        )
        return batch_loader

    def load(self, batch: int) -> Any:
        requests = self._requests
        requests.wanted = [batch]
        while True:
            try:
                data = next(self._batches)
            except StopIteration:
                requests.asked.clear()
                self._batches = iter(self._loader)
                data = next(self._batches)
            if requests.asked.popleft() == batch:  # Any other has been passed on meanwhile.
                return data

    def close(self) -> None:
        self._requests.order, self._requests.coming = [], lambda count: []
