"""The one cluster that a notebook's magics share."""

from IPython.core.magic import Magics

from nbdist.api import NotebookCluster
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.frontend.notebook_host import NotebookHost

_NO_CLUSTER = "There is no cluster yet: start one with `%dist_init -n 2`."


class Notebook(NotebookHost):
    _api: NotebookCluster | None = None

    @property
    def api(self) -> NotebookCluster:
        if self.cluster is None:
            raise NbdistError(_NO_CLUSTER)
        return self.last_api

    @property
    def last_api(self) -> NotebookCluster:
        """Even if it was shut down: it still has its output."""
        if self._api is None:
            raise NbdistError(_NO_CLUSTER)
        return self._api

    def start(self, settings: Settings, timeout: float | None) -> None:
        if self.cluster is None:
            earlier = self._api
            self._api = NotebookCluster(settings, self.screen, timeout, self.adopt)
            self._api.put_results_in(self.shell.user_ns)
            if earlier:
                self._api.replay.inherit(earlier.replay)
        else:
            self.api.session.resize(settings, timeout)


class NotebookMagics(Magics):
    """The base of every group of nbdist's magics."""

    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook.shell)
        self.notebook = notebook
