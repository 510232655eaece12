"""What a machine offers to the cluster: how many ranks, and on which devices."""

import os
from dataclasses import dataclass

from nbdist.errors import NbdistError
from nbdist.machine.gpus import gpus
from nbdist.protocol.frames import MAX_RANKS


@dataclass(frozen=True)
class Offer:
    gpus: tuple[int | None, ...]  # One entry for each rank.
    device: str = "auto"
    first_rank: int | None = None
    address: str | None = None
    names_gpus: bool = False  # The user chose the cards.

    @property
    def procs(self) -> int:
        return len(self.gpus)


def assign_gpus(procs: int | None, chosen: list[int] | None, device: str) -> tuple[int | None, ...]:
    """Each rank's GPU. Ranks share cards when there are more ranks than cards."""
    if procs is not None and not 1 <= procs <= MAX_RANKS:
        raise NbdistError(f"A machine can run 1 to {MAX_RANKS} ranks, not {procs}.")
    if device in ("cpu", "mps"):
        if chosen:
            raise NbdistError(f"GPUs were named, but the device is {device}: drop one of the two.")
        return (None,) * (procs or 1)
    cards = chosen or [gpu.index for gpu in gpus()]
    if not cards:
        return (None,) * (procs or 1)
    return tuple(cards[slot % len(cards)] for slot in range(procs or len(cards)))


def rank_environment(procs: int, extra: dict[str, str]) -> dict[str, str]:
    defaults = {
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # So that torch numbers cards as nvidia-smi does.
    }
    if procs > 1:  # Otherwise each rank's torch claims every core.
        defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // procs))
    # The notebook's own kernel settings would mislead libraries on a local rank.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name != "NBDIST_CODE" and not name.startswith("JPY_")
    }
    return defaults | inherited | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"} | extra
