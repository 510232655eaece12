"""NVIDIA cards as the driver reports them, with no torch and no CUDA context."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    """One card. A figure that its driver does not report is 0."""

    index: int  # As in `cuda:0`.
    name: str
    load: int  # Percent.
    memory_used: int  # Bytes, by all programs.
    memory_total: int
    capability: tuple[int, int] = (0, 0)


def gpus() -> list[Gpu]:
    """The cards that torch may use here; none without a driver.

    The driver counts in bus order. On a machine with unlike cards, torch counts the same way
    only under CUDA_DEVICE_ORDER=PCI_BUS_ID.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [
            handle
            for position in range(_ask(pynvml.nvmlDeviceGetCount) or 0)
            if (handle := _ask(pynvml.nvmlDeviceGetHandleByIndex, position)) is not None
        ]
        uuids = [_ask(pynvml.nvmlDeviceGetUUID, handle) or "" for handle in handles]
        visible = visible_positions(os.environ.get("CUDA_VISIBLE_DEVICES"), uuids)
        return [_describe(index, handles[position]) for index, position in enumerate(visible)]
    finally:
        _ask(pynvml.nvmlShutdown)


def visible_positions(setting: str | None, uuids: Sequence[str]) -> list[int]:
    """The cards that CUDA_VISIBLE_DEVICES selects, by CUDA's rules, as positions in `uuids`."""
    if setting is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            position
            for position, uuid in enumerate(uuids)
            if entry == str(position) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break  # An invalid entry hides the rest.
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows, as nvidia-smi shows it."""
    _ask(pynvml.nvmlInit)
    number = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
    _ask(pynvml.nvmlShutdown)
    return (number // 1000, number % 1000 // 10) if number else None


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _describe(index: int, handle: object) -> Gpu:
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        index=index,
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        load=rates.gpu if rates else 0,
        memory_used=memory.used if memory else 0,
        memory_total=memory.total if memory else 0,
        capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0),
    )
