"""The one cluster that a notebook's magics share."""

from IPython.core.magic import Magics

from nbdist.api import NotebookCluster
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.frontend.notebook_host import NotebookHost


class Notebook(NotebookHost):
    _api: NotebookCluster

    @property
    def api(self) -> NotebookCluster:
        if self.cluster is None:
            raise NbdistError("There is no cluster yet: start one with `%dist_init -n 2`.")
        return self._api

    def start(self, settings: Settings, timeout: float | None) -> None:
        if self.cluster is None:
            self._api = NotebookCluster(settings, self.screen, timeout, self.adopt)
        else:
            self._api.session.resize(settings, timeout)


class NotebookMagics(Magics):
    """The base of every group of nbdist's magics."""

    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook.shell)
        self.notebook = notebook
