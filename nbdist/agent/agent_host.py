"""All that a feature may use of an agent."""

import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from nbdist.agent.cell_records import CellRecords
from nbdist.net.dispatcher import Dispatcher
from nbdist.net.loop import Task
from nbdist.protocol.encoding import Packet
from nbdist.protocol.supervision import AgentState
from nbdist.transfer.table import Transfers


class AgentHost:
    send: Callable[[bytes], None]  # To the notebook, in order with the output. On the I/O thread.

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.on, self.serve = (
            dispatcher.on,
            dispatcher.serve,
        )  # The notebook's messages, on the I/O thread.
        self.transfers = Transfers(dispatcher)
        self.folder = Path.cwd()
        self.rank_environment: dict[str, str] = {}  # Added to that of each new rank.
        self.notebook: tuple[str, int] | None = None  # On a worker: its name and port.
        # A worker's other notebooks use the same folder. These two are replaced, never changed.
        self.other_agents: list[AgentState] = []
        self.shares: dict[str, str] = {}  # This agent's, as in `AgentState`.
        self.cells = CellRecords()
        # Given a slot and a background cell that is ending, if some of its output found no room.
        self.on_gap: Callable[[int, int], None] = lambda slot, cell: None
        self._listeners: list[Callable[[int, Packet], None]] = []

    def overhear(self, listener: Callable[[int, Packet], None]) -> None:
        """It is given each packet to or from a rank, with that rank's slot, on the I/O thread."""
        self._listeners.append(listener)

    def tell_listeners(self, slot: int, packet: Packet) -> None:
        for listener in self._listeners:
            listener(slot, packet)

    def own_thread(self, name: str) -> Callable[[Task], None]:
        """Runs tasks in order, off the I/O thread. Unlike an executor, it never delays Ctrl-C."""
        tasks: SimpleQueue[Task] = SimpleQueue()

        def serve() -> None:
            while True:
                tasks.get()()

        threading.Thread(target=serve, name=f"nbdist-{name}", daemon=True).start()
        return tasks.put
