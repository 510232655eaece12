"""Joins the queue of background cells to the mesh and the agent. On the listener's thread."""

from collections.abc import Callable
from functools import partial

from nbdist.group.world import World
from nbdist.protocol import messages as m
from nbdist.protocol.reports import Cell
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.cell_queue import CellQueue
from nbdist.rank.seating import Seating


class Turns:
    def __init__(self, link: AgentLink, seating: Seating, run: Callable[[m.Execute], None]) -> None:
        self._link, self._run = link, run
        self._world: World  # The queue's rank numbers are this one's.
        self._queue = CellQueue(self._send, self._ask_agent, self._report_drop)
        self._due: dict[int, m.Execute] = {}  # They wait only for the agent.
        self._latest = 0  # The last queued cell whose turn came.
        seating.on_new_world.append(self._watch)
        link.dispatcher.on(m.Begin, lambda it, _: self._run(self._due.pop(it.cell.id)))

    def add(self, execute: m.Execute) -> None:
        if execute.cell.after:
            self._queue.add(execute, self._world.dead_ranks)
        else:
            self._run(execute)

    def drop(self, cell: int, why: str) -> bool:
        """False if it is not waiting."""
        return self._queue.drop(cell, why)

    def has_waiting(self) -> bool:
        return not self._queue.is_empty

    def has_let_through(self, cell: int) -> bool:
        return cell == self._latest

    def on_end(self, cell: Cell, end: m.CellEnd) -> None:
        """From the main thread."""
        lost = () if end.trouble(cell.number, counts_losses=False) else end.group.left_behind
        self._post(self._queue.on_end, cell.id, end.trouble(cell.number), lost)

    def _post(self, task: Callable[..., object], *arguments: object) -> None:
        self._link.loop.post(partial(task, *arguments))

    def _watch(self, world: World) -> None:
        """From the thread that seats this rank."""
        for form in m.AskEnd, m.TellEnd:
            world.notices.on(form, partial(self._post, self._queue.receive))
        world.on_gone(partial(self._post, self._queue.on_gone))
        self._post(self._move_to, world)

    def _move_to(self, world: World) -> None:
        self._queue.drop_all("the cluster's ranks changed")
        self._world = world

    def _send(self, rank: int, message: m.AskEnd | m.TellEnd) -> None:
        self._world.notices.send([rank], message)

    def _ask_agent(self, execute: m.Execute) -> None:
        self._due[execute.cell.id], self._latest = execute, execute.cell.id
        self._link.send(m.MayBegin(execute.cell.id))

    def _report_drop(self, execute: m.Execute, why: str) -> None:
        self._world.skip_cell(execute.cell)
        self._link.send(m.dropped(execute.cell.id, why))
