"""All that a feature may use of a rank."""

from pathlib import Path
from typing import Any

import torch

from nbdist.group.world import World
from nbdist.patches import Patches
from nbdist.protocol.reports import Cell
from nbdist.rank import cuda_context
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.cell_environment import place_of
from nbdist.rank.cells import CellRunner
from nbdist.rank.kernel import RankKernel
from nbdist.rank.library_memory import Place
from nbdist.rank.main_thread import MainThread
from nbdist.rank.origins import Origins
from nbdist.rank.printing import flush_streams
from nbdist.rank.seating import Seating
from nbdist.transfer.channel import RequestChannel


class RankHost:
    def __init__(
        self,
        link: AgentLink,
        kernel: RankKernel,
        main: MainThread,
        cells: CellRunner,
        seating: Seating,
        origins: Origins,
    ) -> None:
        self._main, self._seating = main, seating
        self.kernel, self.shell = kernel, kernel.shell
        self.namespace: dict[str, Any] = kernel.shell.user_ns
        self.folder = Path.cwd()
        self.patches = Patches()
        self.has_broken_cuda = cuda_context.is_broken
        self.output_hooks, self.models = kernel.shell.output_hooks, seating.models
        self.on_new_world = seating.on_new_world.append  # Called before it meets the other ranks.
        self.around_cell = main.around_cell.append  # A context manager, which may fail the cell.
        # For any thread.
        self.has_queued_cells = cells.turns.has_waiting
        self.send, self.call, self.on_main = link.send, link.call, main.post
        self.to_notebook: RequestChannel = link
        self.transfers = link.transfers
        self.origin, self.enter_origin = origins.current, origins.enter  # Where output belongs.
        self.flush_streams = flush_streams
        # These call back on the listener's thread, which must never be kept waiting.
        self.on, self.serve = link.dispatcher.on, link.dispatcher.serve
        self.later, self.every = link.loop.after, link.loop.every
        # The user's code runs on the main thread: as a cell does, or between cells.
        self.serve_job, self.errands = cells.jobs.serve, cells.errands

    @property
    def cell(self) -> Cell | None:
        """The one that is running."""
        return self._main.cell

    @property
    def place(self) -> Place:
        """Its number and the cluster's size, even during a solo cell."""
        return place_of(self._seating)

    @property
    def world(self) -> World | None:
        return self._seating.formed_world()

    @property
    def device(self) -> torch.device:
        return self._seating.device

    @property
    def switches(self) -> frozenset[str]:
        """The features' flags that the cluster was started with."""
        return self._seating.switches
