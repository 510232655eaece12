"""Choosing a rank's device."""

import torch

from nbdist.errors import NbdistError
from nbdist.machine.gpus import gpus
from nbdist.machine.torch_build import missing_cuda_warning


def choose_device(wanted: str, gpu: int | None) -> tuple[torch.device, str, str]:
    """The device, its name, and a warning if the user likely expected a better one."""
    if wanted == "mps":
        if not torch.backends.mps.is_available():
            raise NbdistError("MPS needs a Mac with Apple silicon: use --device auto or cpu.")
        return torch.device("mps"), "", ""
    if wanted != "cpu" and torch.cuda.is_available():
        index, count = gpu or 0, torch.cuda.device_count()
        if index >= count:
            raise NbdistError(f"there is no GPU {index}: choose from 0 to {count - 1}.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index), torch.cuda.get_device_name(index), ""
    problem = "" if wanted == "cpu" else _why_the_card_is_idle()
    if wanted == "cuda" or (gpu is not None and wanted == "auto" and not problem):
        raise NbdistError(problem or "no NVIDIA card was found: drop the GPU flags to use the CPU.")
    return torch.device("cpu"), "", problem


def _why_the_card_is_idle() -> str:
    if (warning := missing_cuda_warning()) or not (cards := gpus()):
        return warning
    return (
        f"torch {torch.__version__} cannot use the {cards[0].name}. "
        "Update the NVIDIA driver; `nbdist doctor` there says more."
    )
