"""The pure parts, under seeded random schedules: no sockets, threads or clocks."""

import random
from collections import deque

import pytest

from nbdist.group.rules.calls import Blocked, Call, CellRun, Stage
from nbdist.group.rules.checks import check_collective, fits
from nbdist.group.rules.matcher import Matcher
from nbdist.group.rules.messages import Probe, ProbeReply, Record, Signature
from nbdist.group.rules.watch import DeadlockWatch
from nbdist.group.transport.mesh_delivery import MeshDelivery, decode_frame
from nbdist.protocol.reports import Cell

BARRIER = Signature("barrier", None, "", ((),), ((),))


class Network:
    """Loses, repeats and reorders frames. A sender repeats its own now and then, as on a redial."""

    def __init__(self, draw, size):
        self._draw = draw
        self._ends = {(a, b): MeshDelivery() for a in range(size) for b in range(size) if a != b}
        self._in_flight = []

    def send(self, source, target, message):
        self._in_flight.append((source, target, self._ends[source, target].numbered(message)))

    def is_settled(self):
        return not any(end.backlog for end in self._ends.values())

    def step(self, deliver):
        if not self._in_flight or self._draw.random() < 0.01:
            for (source, target), end in self._ends.items():
                frames = [*end.backlog, end.unnumbered()]
                self._in_flight += [(source, target, frame) for frame in frames]
            return
        index = self._draw.randrange(min(len(self._in_flight), 6))
        fate = self._draw.random()
        source, target, frame = self._in_flight[index] if fate < 0.1 else self._in_flight.pop(index)
        number, acknowledged, message = decode_frame(frame)
        if fate < 0.9 and self._ends[target, source].accept(number, acknowledged, len(frame)):
            deliver(source, target, message)


def test_messages_arrive_once_and_in_order_and_are_then_forgotten():
    for seed in range(50):
        draw, heard = random.Random(seed), {0: [], 1: []}
        network = Network(draw, 2)
        unsent = deque((rank, number) for number in range(20) for rank in (0, 1))

        while unsent or not network.is_settled():
            if unsent and draw.random() < 0.3:
                rank, number = unsent.popleft()
                network.send(rank, 1 - rank, Probe(number, 0))
            network.step(lambda _, target, message: heard[target].append(message.cell))  # noqa: B023

        assert heard == {0: list(range(20)), 1: list(range(20))}, seed


def announce(matcher, call):
    record = Record(call.key, BARRIER, call.where, None, [])
    matcher.announce(call, dict.fromkeys(call.ranks, record))


class SimulatedRank:
    """Runs cells of barriers. A cell is a list of groups, which may end in "raise"."""

    def __init__(self, rank, size, network, cells):
        self.rank, self._network = rank, network
        self.matcher = Matcher(rank, self._send)
        self.watch = DeadlockWatch(
            self.matcher, size, lambda *to: network.send(rank, *to), lambda: False
        )
        self.cells = deque((Cell(at, at, tuple(range(size))), deque(steps)) for at, steps in cells)
        self.completed = []  # The cell, and the cells in which the other members made their calls.
        self.faults = {}
        self._call = None

    def _send(self, target, message):
        self.watch.sent[target] += 1
        self._network.send(self.rank, target, message)

    def receive(self, source, message):
        if isinstance(message, Probe | ProbeReply):
            self.watch.receive(source, message)
        else:
            self.watch.seen[source] += 1
            self.matcher.receive(source, message)

    def step(self, now):
        cell, steps = self.cells[0]
        if not self.matcher.running:
            self.matcher.begin_cell(CellRun(cell))
        elif self._call:
            self._collect(self._call, cell)
        elif not steps or steps[0] == "raise":
            self._end("raised" if steps else "finished")
        else:
            self._start(steps.popleft(), cell, now)

    def _start(self, group, cell, now):
        run = self.matcher.running
        call = self._call = Call("barrier", group, str(cell.id), run, now)
        self.matcher.open(call, str(group))
        if not call.fault:
            announce(self.matcher, call)
            run.blocked = Blocked(call, now)

    def _collect(self, call, cell):
        if call.missing() and not call.fault:
            return
        if not call.fault:
            self.completed.append((cell.id, {int(at.where) for at in call.records.values()}))
        self.matcher.close(call)
        self.matcher.running.blocked = self._call = None
        if call.fault:
            self.faults[cell.id] = call.fault
            self._end("raised")

    def _end(self, outcome):
        if outcome != "finished":
            self.matcher.cancel_cell(outcome)
        self.matcher.end_cell(outcome)
        self.cells.popleft()


def random_cell(draw, size, is_valid):
    """Each rank's steps. A valid cell is one order of barriers, seen from each rank."""
    groups = [tuple(sorted(draw.sample(range(size), draw.randint(2, size)))) for _ in range(5)]
    programs = [[group for group in groups if rank in group] for rank in range(size)]
    for steps in [] if is_valid else draw.sample(programs, 2):
        mistake, place = draw.choice(["shuffle", "shuffle", "cut", "raise"]), draw.randrange(4)
        if mistake == "shuffle":
            draw.shuffle(steps)
        else:
            steps[place:] = ["raise"] if mistake == "raise" else []
    return programs


def simulate(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 4)
    cells = [random_cell(draw, size, is_valid=number % 2 == 1) for number in range(4)]
    network = Network(draw, size)
    ranks = [
        SimulatedRank(rank, size, network, [(at, cell[rank]) for at, cell in enumerate(cells)])
        for rank in range(size)
    ]
    speeds = [draw.choice([0.02, 0.5, 1]) for _ in ranks]  # Some are very slow.
    for tick in range(200_000):
        if not any(rank.cells for rank in ranks) and network.is_settled():
            return cells, ranks
        network.step(lambda source, target, message: ranks[target].receive(source, message))
        rank = draw.choice(ranks)
        rank.watch.tick(tick / 500)
        if rank.cells and draw.random() < speeds[rank.rank]:
            rank.step(tick / 500)
    pytest.fail(f"Seed {seed} hangs.")


def test_every_cell_ends_a_valid_one_succeeds_and_cells_never_pair():
    kinds = set()
    for seed in range(60):
        cells, ranks = simulate(seed)

        for rank in ranks:
            assert all(theirs == {mine} for mine, theirs in rank.completed), seed
            for valid in (1, 3):
                done = [cell for cell, _ in rank.completed if cell == valid]
                assert valid not in rank.faults, seed
                assert len(done) == len(cells[valid][rank.rank]), seed
            assert not (rank.matcher.calls or rank.matcher._early_records), seed
            assert not rank.matcher._early_faults, seed
            kinds |= {fault.kind for fault in rank.faults.values()}

    assert kinds == {"abandoned", "deadlock"}


class ThreadedRank:
    """Each cell starts a thread that queues barriers. All cells but the last are stopped."""

    def __init__(self, rank, size, network, draw):
        self.matcher = Matcher(rank, lambda *to: network.send(rank, *to))
        self.ranks = tuple(range(size))
        self.queue = deque()
        self.completed = []  # Each call's name, and the names of those that it paired with.
        self.cells = deque(range(3))
        self.unmade = []  # For each thread, the calls that it has yet to make.
        self._draw = draw

    def step_cell(self):
        cell = self.cells[0]
        if not self.matcher.running:
            self.matcher.begin_cell(CellRun(Cell(cell, cell, self.ranks)))
            count = 3 if len(self.cells) == 1 else self._draw.randrange(4)
            self.unmade.append(deque((cell, number) for number in range(count)))
            return
        # The others may have finished before Stop came.
        is_stopped = len(self.cells) > 1 and (
            self.matcher.rank == cell % len(self.ranks) or self._draw.random() < 0.5
        )
        if is_stopped:
            self.matcher.cancel_cell("stopped")
        self.matcher.end_cell("stopped" if is_stopped else "finished")
        self.cells.popleft()

    def step_thread(self):
        # A thread's calls are in order, but a stopped thread's may come at any time.
        if threads := [calls for calls in self.unmade if calls]:
            cell, number = self._draw.choice(threads).popleft()
            call = Call("barrier", self.ranks, f"{cell}.{number}", None, 0, thread="thread")
            call.started_by = cell
            self.matcher.open(call, "threads")
            self.queue.append(call)
            if len(self.queue) == 1:
                self.matcher.take_turn(call)

    def step_queue(self):
        if not self.queue:
            return
        call = self.queue[0]
        if call.stage is Stage.PREPARING and not call.fault:
            announce(self.matcher, call)
        elif call.fault or call.is_matched():
            if call.is_matched():
                self.completed.append((call.where, {at.where for at in call.records.values()}))
            self.matcher.close(self.queue.popleft())
            if self.queue:
                self.matcher.take_turn(self.queue[0])


def simulate_threads(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 4)
    network = Network(draw, size)
    ranks = [ThreadedRank(rank, size, network, draw) for rank in range(size)]
    network_speed = draw.choice([0.05, 0.5, 1])  # Cells may come and go while a message travels.
    for _ in range(200_000):
        if network.is_settled() and not any(at.cells or at.queue or any(at.unmade) for at in ranks):
            return ranks
        if draw.random() < network_speed:
            network.step(lambda source, to, message: ranks[to].matcher.receive(source, message))
        rank = draw.choice(ranks)
        draw.choice([rank.step_thread, rank.step_queue])()
        # As in a notebook, a cell begins once the one before it has ended everywhere.
        is_due = rank.matcher.running or len(rank.cells) == max(len(at.cells) for at in ranks)
        if rank.cells and is_due and draw.random() < 0.05:
            rank.step_cell()
    pytest.fail(f"Seed {seed} hangs.")


def test_after_stop_new_threads_pair_with_each_other_and_never_with_old_ones():
    for seed in [*range(100), 436, 1127]:  # In those two, a rank gives up after it has confirmed.
        for rank in simulate_threads(seed):
            assert all(theirs == {mine} for mine, theirs in rank.completed), seed
            assert [mine for mine, _ in rank.completed][-3:] == ["2.0", "2.1", "2.2"], seed
            assert not (rank.matcher.calls or rank.matcher._early_records), seed
            assert not rank.matcher._early_faults, seed


@pytest.mark.parametrize(
    ("given", "taken", "expected"),
    [
        ((), (1,), True),
        ((2, 1, 3), (2, 3), True),
        ((6,), (2, 3), True),
        ((0, 3), (2, 0), True),
        ((2, 3), (3, 2), False),
        ((2,), (3,), False),
    ],
)
def test_which_shapes_fit(given, taken, expected):
    assert fits(("int8", given), ("int8", taken)) is expected
    assert fits(("int8", taken), ("int8", given)) is expected
    assert not fits(("int8", given), ("uint8", taken))


def test_any_single_wrong_count_in_an_all_to_all_is_found_and_named():
    for seed in range(100):
        draw = random.Random(seed)
        members = sorted(draw.sample(range(9), draw.randint(2, 5)))
        places = range(len(members))
        counts = [[draw.randrange(4) for _ in places] for _ in places]
        wrong = (draw.choice(places), draw.choice(places)) if seed % 2 else None

        def record(me, places=places, counts=counts, wrong=wrong):
            gives = tuple((("int8", (counts[me][to] + ((me, to) == wrong),)),) for to in places)
            takes = tuple((("int8", (counts[source][me],)),) for source in places)
            return Record(("", 0, 0), Signature("all_to_all", None, "", gives, takes), "", "", None)

        fault = check_collective(members, [record(me) for me in places], {})

        if wrong:
            assert f"Rank {members[wrong[0]]} sends" in fault.text
            assert f"where rank {members[wrong[1]]} expects" in fault.text
        else:
            assert fault is None
