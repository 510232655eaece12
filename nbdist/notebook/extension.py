"""`%load_ext nbdist`."""

from IPython.core.interactiveshell import InteractiveShell

from nbdist.notebook.magics.lifecycle import ClusterMagics
from nbdist.notebook.magics.measuring import InsightMagics
from nbdist.notebook.magics.nbdistributed import HabitMagics
from nbdist.notebook.magics.running import CellMagics
from nbdist.notebook.magics.serving import MeetingMagics
from nbdist.notebook.magics.transfers import SharingMagics
from nbdist.notebook.state import Notebook, NotebookMagics

_MAGICS: list[type[NotebookMagics]] = [
    ClusterMagics,
    CellMagics,
    SharingMagics,
    InsightMagics,
    HabitMagics,
    MeetingMagics,
]


def load(shell: InteractiveShell) -> None:
    # %reload_ext must not orphan a running cluster.
    if ClusterMagics.__name__ not in shell.magics_manager.registry:
        notebook = Notebook(shell)
        shell.register_magics(*(magics(notebook) for magics in _MAGICS))
