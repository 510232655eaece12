"""`%load_ext nbdist`."""

from IPython.core.interactiveshell import InteractiveShell

from nbdist.notebook.cell_magics import CellMagics
from nbdist.notebook.cluster_magics import ClusterMagics
from nbdist.notebook.habit_magics import HabitMagics
from nbdist.notebook.insight_magics import InsightMagics
from nbdist.notebook.meeting_magics import MeetingMagics
from nbdist.notebook.sharing_magics import SharingMagics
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
