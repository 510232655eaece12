"""Run PyTorch on several machines from a notebook: `%load_ext nbdist`, or `nbdist.Cluster`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbdist.errors import (
    CollectiveAbandoned,
    CollectiveError,
    CollectiveMismatch,
    Deadlock,
    NbdistError,
    RemoteError,
)
from nbdist.machine import package_moves

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbdist.api import Cluster
    from nbdist.features.checkpoints.on_rank import save
    from nbdist.features.metrics.on_rank import log
    from nbdist.features.spread.on_rank import spread
    from nbdist.features.together.on_rank import leads, together
    from nbdist.group.standalone import init_process_group

__version__ = "0.3.0.dev0"

__all__ = [
    "Cluster",
    "CollectiveAbandoned",
    "CollectiveError",
    "CollectiveMismatch",
    "Deadlock",
    "NbdistError",
    "RemoteError",
    "init_process_group",
    "leads",
    "log",
    "save",
    "spread",
    "together",
]

# Imported on first use: the notebook and the agent must start without torch.
_LAZY = {
    "Cluster": "nbdist.api",
    "init_process_group": "nbdist.group.standalone",
    "leads": "nbdist.features.together.on_rank",
    "log": "nbdist.features.metrics.on_rank",
    "save": "nbdist.features.checkpoints.on_rank",
    "spread": "nbdist.features.spread.on_rank",
    "together": "nbdist.features.together.on_rank",
}

package_moves.recover()  # Before any import that a killed `%dist_install` may have broken.


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'nbdist' has no attribute {name!r}")


def load_ipython_extension(shell: "InteractiveShell") -> None:
    import_module("nbdist.notebook.extension").load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    import_module("nbdist.notebook.extension").unload(shell)
