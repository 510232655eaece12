"""Whether the installed torch can use this machine's card, found without importing torch."""

import runpy
from importlib.util import find_spec
from pathlib import Path

from nbdist.machine.gpus import gpus
from nbdist.machine.torch_versions import cuda_install_command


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
