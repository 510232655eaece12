"""Which versions of torch are tested, and what to tell the user of another. Imports no torch."""

import platform

from nbdist.errors import NbdistError
from nbdist.machine.gpus import cuda_install_command, gpus
from nbdist.machine.shell import pip_install

OLDEST, NEWEST = "2.7.1", "2.16.0"


class TorchChanged(NbdistError):
    """This torch has changed something private that nbdist uses."""

    @classmethod
    def about(cls, version: str, purpose: str, detail: object) -> "TorchChanged":
        install = cuda_install_command(NEWEST) if gpus() else pip_install(f"torch=={NEWEST}")
        return cls(
            f"torch {version} on {platform.node()} has changed something that nbdist needs to "
            f"{purpose} ({detail}). nbdist is tested with torch {OLDEST} to {NEWEST}. "
            f"On that machine, run this, then start its ranks again:\n  {install}"
        )
