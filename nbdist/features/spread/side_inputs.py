"""What the layers take beside the hidden state, and must go from rank to rank with it.

Every rank computes masks, positions and the like for itself. Two kinds of input need more:

- One that needs a gradient. All layers use the first rank's copy, so the gradient comes back whole.
- A dict in which a layer leaves values for later ones, such as keys that they reuse.
"""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_PLAIN = Tensor, bool, int, float, str, type(None)
_WITHHELD = ...

Left = list[dict[Any, Any]]


class TrainedInputs:
    """Those of the first layer. A later layer may take other slices of the same tensors."""

    def __init__(self, values: Iterable[Any]) -> None:
        wholes = map(_whole, filter(needs_gradient, values)) if torch.is_grad_enabled() else ()
        usable = (it for it in wholes if it.is_contiguous() and not it.storage_offset())
        self.originals = list({id(it): it for it in usable}.values())
        self.copies: list[Tensor] = []

    def covers(self, value: Any) -> bool:
        return needs_gradient(value) and any(_whole(value) is it for it in self.originals)

    def substitute(self, value: Any) -> Any:
        if not self.covers(value):
            return value
        copy = self.copies[list(map(id, self.originals)).index(id(_whole(value)))]
        return copy.as_strided(value.shape, value.stride(), value.storage_offset())


class SharedDicts:
    """Those that the first layer takes. Once the layers have run, what they left fails if used."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._dicts = list(filter(is_dict, values))
        self.originals = [{key: tree_leaves(it[key]) for key in it} for it in self._dicts]

    def covers(self, value: Any) -> bool:
        return any(value is it for it in self._dicts)

    def from_now(self) -> "SharedDicts":
        return SharedDicts(self._dicts)

    def left(self, with_values: bool) -> Left:
        """An object that may hide a tensor is withheld, since its gradient would be lost."""
        return [
            {
                key: value if with_values and _is_plain(value) else _WITHHELD
                for key, value in shared.items()
                if key not in original or _ids(original[key]) != _ids(value)
            }
            | {key: _WITHHELD for key in original if key not in shared}
            for shared, original in zip(self._dicts, self.originals, strict=True)
        ]

    def update(self, left: Left, placeholder: Tensor) -> None:
        for shared, values in zip(self._dicts, left, strict=True):
            shared.update(
                {key: placeholder if it is _WITHHELD else it for key, it in values.items()}
            )

    def restored_for(self, backward: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Gradient checkpointing replays this rank's layers, which need the present values."""
        saved = [(shared, dict(shared)) for shared in self._dicts]

        def restore_and_run(gradients: Any) -> Any:
            for shared, values in saved:
                shared.update(values)
            return backward(gradients)

        return restore_and_run


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def is_dict(value: Any) -> bool:
    # This runs for each layer of each token, and `isinstance` is slow for an abstract class.
    return hasattr(value, "keys") and isinstance(value, MutableMapping)


def _whole(tensor: Any) -> Tensor:
    return tensor._base if needs_gradient(tensor._base) else tensor


def _ids(value: Any) -> list[int]:
    return list(map(id, tree_leaves(value)))


def _is_plain(value: Any) -> bool:
    return all(type(leaf) in _PLAIN for leaf in tree_leaves(value))
