"""The ranks' queues, under random schedules of arrivals, ends and deaths."""

import random
from collections import defaultdict, deque
from functools import partial

import pytest
from msgspec.structs import replace

from nbdist.cluster import queueing
from nbdist.cluster.execution import Execution
from nbdist.cluster.queueing import MAX_QUEUED, ahead_of, behind, check_room, warn_of_sleep
from nbdist.errors import NbdistError
from nbdist.protocol.messages import CellEnd, CellFault, Died, Execute
from nbdist.protocol.reports import Cell
from nbdist.rank.cell_queue import CellQueue

RANKS = range(3)


def queued(rank_sets, keep_going=()):
    """As the notebook would send them, before any has ended."""
    executions = []
    for number, ranks in enumerate(rank_sets, 1):
        ahead = ahead_of(ranks, executions)
        after = tuple(it.cell.id for it in ahead)
        cell = Cell(number, number, tuple(ranks), after=after, keep_going=number in keep_going)
        cell = replace(cell, outlasts_loss=queueing.outlasts_loss(cell, ahead))
        executions.append(Execution(cell, frozenset(ranks), waiting=frozenset(after and ranks)))
    return executions


class Ranks:
    def __init__(self, cells, faults):
        self.wires = defaultdict(deque)  # Each keeps its order, and nothing else does.
        self.running, self.ran, self.dropped, self.dead = {}, set(), set(), set()
        self.cut, self.begun_on = set(), {}
        self._cells, self._faults = cells, faults
        calls = self._send, self._begin, self._drop
        self.queues = [CellQueue(*(partial(it, rank) for it in calls)) for rank in RANKS]
        for cell in cells.values():
            execute = Execute(cell, awaited={it: cells[it].ranks for it in cell.after})
            for rank in cell.ranks:
                self.wires["notebook", rank].append(partial(self._arrive, rank, execute))

    def _arrive(self, rank, execute):
        if execute.cell.after:
            self.queues[rank].add(execute, self.dead)
        else:
            self._begin(rank, execute)

    def _send(self, source, target, message):
        self.wires[source, target].append(partial(self.queues[target].receive, source, message))

    def _begin(self, rank, execute):
        cell = execute.cell
        for earlier in self._cells.values():
            if earlier.id < cell.id and set(earlier.ranks) & set(cell.ranks):
                awaited = cell.ranks if cell.outlasts_loss else earlier.ranks
                assert {(earlier.id, it) for it in awaited} <= self.ran - self._faults
        self.begun_on[cell.id, rank] = cell.ranks
        assert self.running.setdefault(rank, cell.id) == cell.id
        self.wires["main", rank].append(partial(self._end, rank))

    def _end(self, rank):
        self.ran.add(end := (self.running.pop(rank), rank))
        if end in self._faults:
            self.queues[rank].on_end(end[0], "it failed")
        else:
            lost = tuple((self.dead | self.cut).intersection(self.begun_on[end]) - {rank})
            self.queues[rank].on_end(end[0], "it lost a rank" if lost else "", lost)

    def _drop(self, rank, execute, why):
        self.dropped.add((execute.cell.id, rank))

    def kill(self, victim):
        self.dead.add(victim)
        for rank in RANKS:
            self.wires[victim, rank].append(partial(self.queues[rank].on_gone, victim))

    def step(self, chance):
        away = self.dead | self.cut
        busy = [wire for (_, to), wire in self.wires.items() if wire and to not in away]
        if busy:
            chance.choice(busy).popleft()()
        return bool(busy)


@pytest.mark.parametrize("with_death", [False, True])
def test_a_cell_runs_just_when_all_before_it_have_ended_well_and_none_waits_for_ever(with_death):
    for chance in map(random.Random, range(300)):
        executions = queued(sorted(chance.sample(RANKS, chance.randint(1, 3))) for _ in range(6))
        cells = {it.cell.id: it.cell for it in executions}
        parts = {(cell.id, rank) for cell in cells.values() for rank in cell.ranks}
        faults = set(chance.sample(sorted(parts), chance.randint(0, 2)))
        ranks = Ranks(cells, faults)

        if with_death:
            for _ in range(chance.randrange(60)):
                ranks.step(chance)
            ranks.kill(chance.choice(RANKS))
        while ranks.step(chance):
            pass

        assert not ranks.ran & ranks.dropped
        assert {it for it in parts if it[1] not in ranks.dead} <= ranks.ran | ranks.dropped
        if not with_death:
            doomed = {it.cell.id for cell, _ in faults for it in behind(cells[cell], executions)}
            assert ranks.dropped == {it for it in parts if it[0] in doomed}


@pytest.mark.parametrize("how", ["dies", "is silent"])
def test_cells_that_keep_going_outlast_a_lost_rank_but_no_failure(how):
    for chance in map(random.Random, range(200)):
        cells = {it.cell.id: it.cell for it in queued([RANKS] * 5, keep_going=[1, 2, 3, 5])}
        last = chance.choice([1, 2, 3])
        ranks = Ranks(cells, {(last, 0)} if last < 3 else set())
        for rank in RANKS:
            while ranks.wires["notebook", rank]:
                ranks.wires["notebook", rank].popleft()()

        ranks.kill(2) if how == "dies" else ranks.cut.add(2)
        while ranks.step(chance):
            pass
        ranks.cut.clear()
        while ranks.step(chance):
            pass

        for rank in 0, 1:
            assert {cell for cell, it in ranks.ran if it == rank} == set(range(1, last + 1))
            assert {cell for cell, it in ranks.dropped if it == rank} == set(range(last + 1, 6))
        assert {it for (cell, _), it in ranks.begun_on.items() if cell > 1} <= {(0, 1)}


def test_the_notebook_drops_only_what_cannot_outlast_a_loss():
    first, second, third, fourth = cells = queued([[0, 1]] * 3 + [[0]], keep_going=[1, 2, 4])
    for each in cells:
        each.on_death(1, Died("died", ""))
    assert not (second.trouble or second.failed)
    assert third.dropped and not fourth.cell.outlasts_loss
    assert queueing.dropped_by(first, cells) == []
    assert queueing.dropped_by(second, cells) == [third, fourth]

    first.on_end(0, CellEnd(1, "raised", CellFault("OSError", "", "")))
    assert queueing.dropped_by(first, cells) == [second, third, fourth]
    second.on_death(0, Died("died", ""))
    assert second.dropped


def test_a_full_queue_refuses_another_cell():
    check_room(queued([[0]] * MAX_QUEUED))
    with pytest.raises(NbdistError, match="queue is full"):
        check_room(queued([[0]] * (1 + MAX_QUEUED)))


def test_a_queue_that_ties_the_pcs_to_the_laptop_gets_a_warning():
    cells = [it.cell for it in queued([[0, 1], [1, 2]])]
    assert "needs rank 0 of this machine" in (warning := warn_of_sleep(cells, [0]))
    assert "`--ranks 1-2`" in warning
    assert warn_of_sleep(cells[1:], [0]) == warn_of_sleep(cells, RANKS) == ""
