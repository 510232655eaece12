"""Whether the installed torch can use this machine's card, found without importing torch."""

import platform
import runpy
from importlib.util import find_spec
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.machine.gpus import gpus
from nbdist.machine.torch_versions import cuda_install_command, install_command

NO_TORCH_FOR_INTEL_MACS = (
    "PyTorch has no recent build for an Intel Mac, so no rank or store can run here. "
    "The notebook itself needs none: use the PCs' ranks, as in %dist_init --remote 2."
)


def is_intel_mac() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "x86_64")


def require_torch() -> None:
    """Before ranks or a store start on this machine."""
    if find_spec("torch") is None:
        raise NbdistError(
            NO_TORCH_FOR_INTEL_MACS
            if is_intel_mac()
            else f"That needs torch, and this Python has none: {install_command()}"
        )


def missing_cuda_warning() -> str:
    """Empty, unless there is an NVIDIA card and torch was built without CUDA."""
    cards, torch = gpus(), find_spec("torch")
    if not (cards and torch and torch.origin):
        return ""
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    if build.get("cuda"):
        return ""
    return (
        f"torch {build['__version__']} has no CUDA, so the {cards[0].name} is not used. "
        f"Install the CUDA build: {cuda_install_command()}"
    )
