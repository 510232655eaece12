"""Simulated CUDA: a CUDA backend for the CPU build of torch on Linux. It is not a GPU.

torch's reducer, autograd threads and futures are the real ones. Streams are queues that run only
when something waits for them, and fresh memory reads as NaN, so a missing wait gives a wrong
number. It has no driver, sparse tensors or CUDA-only kernels, and never reuses memory.

A process has it when started with `environment(cards)`. There, `torch.cuda.simulated` is the
`Controls` of startup/simulated_torch_cuda.py.
"""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest
import torch
from filelock import FileLock

from nbdist.machine.torch_versions import PINNED
from tests.support.requirements import require

HERE = Path(__file__).parent


def environment(cards):
    """The variables that give a Python, and those that it starts, one or two cards."""
    paths = [str(HERE / "startup"), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SIMULATED_CUDA_LIBRARY": str(library()),
        "SIMULATED_CUDA_CARDS": str(cards),
    }


@functools.cache
def library():
    """Built on first use, once for each version of the source and of torch."""
    if sys.platform != "linux":
        pytest.skip("simulated CUDA needs Linux")
    fits = not torch.backends.cuda.is_built() and torch.__version__.split("+")[0] == PINNED
    require(fits, f"simulated CUDA needs the CPU build of torch {PINNED}")
    require(shutil.which("g++"), "simulated CUDA needs g++")
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    key = f"{torch.__version__}-{hashlib.sha256(sources).hexdigest()[:16]}"
    built = platformdirs.user_cache_path("nbdist-tests", ensure_exists=True) / f"cuda-{key}.so"
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            compile_to(built.with_suffix(".part")).replace(built)
    return built


def compile_to(target):
    installed = Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", f"-I{installed / 'include'}"]
    linking = [f"-L{installed / 'lib'}", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, HERE / "backend.cpp", *linking, "-o", target], check=True)
    return target
