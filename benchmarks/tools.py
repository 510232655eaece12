"""nbdist and its peers, each driven through a real notebook kernel."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.notebook import Notebook

PEERS = ("ipyparallel==9.2.0", "nbdistributed==0.1.0", "decorator==5.2.1")
_PEER_FOLDER = Path(__file__).parents[1] / ".cache" / "peers"


@dataclass(frozen=True)
class Tool:
    start: str  # Gives two ranks a process group.
    magic: str
    pull: str = ""  # Rank 0's `big`.
    push: str = ""  # `big`, to rank 0.


TOOLS = {
    "nbdist": Tool(
        "%dist_init -n 2 --device cpu",
        "%%distributed",
        "%dist_pull big --ranks 0",
        "%dist_push big --ranks 0",
    ),
    "ipyparallel": Tool(
        "import ipyparallel, os\n"
        "client = ipyparallel.Cluster(n=2).start_and_connect_sync(activate=True)\n"
        "client[:].scatter('rank', [0, 1], flatten=True, block=True)\n"
        'client[:].execute("import torch, torch.distributed as dist; dist.init_process_group("\n'
        "    f\"'gloo', 'file://{os.getcwd()}/store', rank=rank, world_size=2)\", block=True)",
        "%%px",
        "big = client[0]['big']",
        "client[0].push({'big': big}, block=True)",
    ),
    # It loses a cell that is sent before its workers listen, and gives no sign of when they do.
    "nbdistributed": Tool(
        "%load_ext nbdistributed\n%dist_init -n 2\nimport time; time.sleep(10)", "%%distributed"
    ),
}


def install_peers() -> None:
    """Apart from the venv, which has all that they need but `decorator`."""
    if not all((_PEER_FOLDER / f"{peer.replace('==', '-')}.dist-info").exists() for peer in PEERS):
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade"]
        subprocess.run([*install, "--target", _PEER_FOLDER, *PEERS], check=True)


@contextmanager
def notebook_in(folder: Path) -> Iterator[Notebook]:
    """Ends what the kernel started, by id: nbdistributed's own shutdown kills by name."""
    env = {
        "PYTHONPATH": str(_PEER_FOLDER),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "OMP_NUM_THREADS": "1",
    }
    with Notebook(folder, env=env) as notebook:
        try:
            yield notebook
        finally:
            for child in psutil.Process(notebook.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
