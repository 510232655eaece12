"""All that a feature may use of the user's own kernel."""

from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.frontend.jupyter_screen import screen_for
from nbdist.patches import Patches


class NotebookHost:
    """It outlives `%unload_ext`, which undoes `patches` and keeps the cluster."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell: Any = shell
        self.screen = screen_for(shell)
        self.patches = Patches()  # Every change to the user's kernel goes through this.
        self.automatic = False  # Whether plain cells go to the ranks.
        self._cluster: ClusterHost | None = None
        self._on_cluster: list[Callable[[ClusterHost], object]] = []

    @property
    def cluster(self) -> ClusterHost | None:
        return None if self._cluster is None or self._cluster.closed else self._cluster

    def on_event(self, event: str, listener: Callable[..., object]) -> None:
        """One of IPython's events, such as post_run_cell."""
        self.shell.events.register(event, listener)
        self.patches.callback(self.shell.events.unregister, event, listener)

    def on_cluster(self, listener: Callable[[ClusterHost], object]) -> None:
        """Called with each new cluster, before it starts."""
        self._on_cluster.append(listener)
        self.patches.callback(self._on_cluster.remove, listener)

    def adopt(self, cluster: ClusterHost) -> None:
        self._cluster = cluster
        cluster.on_close(setattr, self, "automatic", False)
        for listener in self._on_cluster:
            listener(cluster)
