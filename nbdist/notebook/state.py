"""The one cluster that a notebook's magics share."""

from collections.abc import Callable

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics

from nbdist.api import Cluster
from nbdist.cluster.session import Session
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.notebook.jupyter_screen import screen_for


class Notebook:
    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.screen = screen_for(shell)
        # Called with each new session, before it starts, to add the notebook's own handlers.
        self.on_session: list[Callable[[Session], None]] = []
        self._cluster: Cluster | None = None

    @property
    def has_cluster(self) -> bool:
        return self._cluster is not None and not self._cluster._session.hub.closed

    @property
    def cluster(self) -> Cluster:
        if self._cluster is None or not self.has_cluster:
            raise NbdistError("There is no cluster yet: start one with `%dist_init -n 2`.")
        return self._cluster

    @property
    def session(self) -> Session:
        return self.cluster._session

    def start(self, settings: Settings, timeout: float | None) -> None:
        if not self.has_cluster:
            session = Session.start(settings, self.screen, timeout, self.on_session)
            self._cluster = Cluster._around(session)
        elif settings == self.session.settings:
            self.session.fill(timeout)
        else:
            raise NbdistError(
                "A cluster with other settings is running, and is kept: to change them, "
                "run %dist_shutdown first, which discards the ranks' variables."
            )


class NotebookMagics(Magics):
    """The base of every group of nbdist's magics."""

    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook.shell)
        self.notebook = notebook
