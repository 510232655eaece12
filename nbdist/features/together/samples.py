"""Figures for a few of a dataset's items, and for a quantized weight's scales, to compare."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from nbdist.features.together.messages import Figures
from nbdist.features.together.randomness import seeded
from nbdist.group.models.training_state import scales

_SAMPLES = 16
_GOLDEN = 0.618034  # Even steps could meet the same class each time.

# Starting a worker takes seconds on Windows, so it is done once for a dataset.
_read_by_worker: weakref.WeakKeyDictionary[Any, Figures] = weakref.WeakKeyDictionary()


def sample_items(loader: DataLoader[Any], size: int) -> Figures:
    """For each field that is the same when it is read twice."""
    places = sorted({int(size * (n * _GOLDEN % 1)) for n in range(_SAMPLES if size else 0)})
    dataset = inner = loader.dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    try:
        if not loader.num_workers or isinstance(inner, TensorDataset | torch.Tensor | list):
            return _steady([_read_here(dataset, places) for _ in range(2)])
        key = loader if type(dataset).__hash__ is None else dataset
        if key not in _read_by_worker:
            _read_by_worker[key] = _steady(_read_in_worker(loader, places))
        return _read_by_worker[key]
    except Exception:  # Its keys are not numbers, or the loop will meet this error in its turn.
        return {}


def forget_samples() -> None:
    """After a refusal, since the user may mend a dataset in place."""
    _read_by_worker.clear()


def _read_here(dataset: Any, places: list[int]) -> list[dict[str, float]]:
    with seeded(0):
        return _figures_of_items([dataset[place] for place in places])


def _read_in_worker(loader: DataLoader[Any], places: list[int]) -> list[Any]:
    """Such a dataset may open files at its first item, which later workers would then share."""
    reader = DataLoader(
        loader.dataset,
        batch_sampler=[places] * 2,
        num_workers=1,
        collate_fn=_figures_of_items,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    return list(reader)


def _figures_of_items(items: list[Any]) -> list[dict[str, float]]:
    return [dict(_figures("item", item)) for item in items]


def _steady(readings: Sequence[list[dict[str, float]]]) -> Figures:
    first, second = (
        {field: [item.get(field, 0) for item in items] for field in set().union(*items)}
        for items in readings
    )
    return {field: figures for field, figures in first.items() if figures == second.get(field)}


def _figures(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """One for each field that holds numbers. A single whole number, such as a label, is an int."""
    is_sequence = isinstance(value, list | tuple)
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _figures(f"{name}[{key!r}]", member)
    elif is_sequence and (name == "item" or not all(isinstance(it, int | float) for it in value)):
        for index, member in enumerate(value):
            yield from _figures(f"{name}[{index}]", member)
    elif is_sequence or isinstance(value, int | float) or hasattr(value, "dtype"):
        with contextlib.suppress(TypeError, ValueError):  # An array of text.
            numbers = torch.asarray(value, copy=True).detach().cpu().reshape(-1)
            if len(numbers) == 1 and not numbers.is_floating_point():
                yield name, int(numbers) % (1 << 63)
            else:  # Weighted by place, or all one-hot labels would be alike.
                weighting = torch.arange(1, len(numbers) + 1, device="cpu")
                yield name, float((numbers.double().abs() * weighting).sum())


def sample_scales(model: torch.nn.Module) -> Figures:
    """Not checksums, because cards round them differently."""
    return {
        field: [float(figure)]
        for name, tensor in scales(model).items()
        for field, figure in _figures(name, tensor)
    }


def differing_field(one: Figures, other: Figures) -> str:
    """Machines decode and round a little differently, so only labels must be the same."""
    for field in sorted(one.keys() & other.keys()):
        pairs = list(zip(one[field], other[field], strict=False))
        if all(isinstance(figure, int) for pair in pairs for figure in pair):
            if one[field] != other[field]:
                return field
        elif sum(not math.isclose(*pair, rel_tol=1e-3) for pair in pairs) > len(pairs) / 2:
            return field
    return ""
