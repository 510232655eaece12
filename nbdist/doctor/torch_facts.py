"""What this machine's torch can do, asked in a child process: a broken torch may crash it."""

import subprocess

import msgspec
from msgspec import Struct

from nbdist.errors import NbdistError
from nbdist.machine.addresses import LOOPBACK
from nbdist.machine.processes import describe_exit, python_running

_PATIENCE_SECONDS = 180  # A virus scanner may read every library at the first import.


class TorchFacts(Struct):
    version: str
    cuda_version: str | None = None
    cuda_works: bool = False
    architectures: list[str] = []  # "sm_75", "compute_90"
    gloo_error: str = ""


def ask_torch() -> TorchFacts:
    try:
        child = subprocess.run(
            python_running(__name__),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise NbdistError(f"no result after {_PATIENCE_SECONDS} s") from None
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NbdistError(last_words or describe_exit(child.returncode))
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=TorchFacts)


def main() -> None:
    import torch

    facts = TorchFacts(
        str(torch.__version__),
        torch.version.cuda,
        torch.cuda.is_available(),
        torch.cuda.get_arch_list(),
    )
    try:
        # is_gloo_available() is true even where no device can be made.
        torch.distributed.ProcessGroupGloo.create_device(hostname=LOOPBACK)
    except (AttributeError, RuntimeError) as error:
        facts.gloo_error = str(error).partition("\n")[0]
    print(msgspec.json.encode(facts).decode())
