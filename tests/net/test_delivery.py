import random
from collections import defaultdict, deque

import pytest

from nbdist.cluster.member_link import MemberLink
from nbdist.net.delivery import MAIN_LANE, Delivery
from nbdist.protocol.encoding import REPLY, pack, pack_as, unpack
from nbdist.protocol.frames import Data
from nbdist.protocol.messages import Execute, Interrupt
from nbdist.protocol.reports import Cell
from nbdist.transfer.messages import WriteChunk

MIB = 2**20


class Side:
    def __init__(self, delivery=None):
        self.delivery = delivery or Delivery()
        self.sent, self.got, self.incoming = [], [], []

    def take(self, frame, now=0):
        whole, answers = self.delivery.receive(frame.header, memoryview(frame.payload), now)
        if whole:
            self.got.append(bytes(whole))
        return answers + self.delivery.due(now)


def by_lane(payloads):
    lanes = defaultdict(list)
    for payload in payloads:
        lanes[payload[:1]].append(payload)
    return lanes


@pytest.mark.parametrize("seed", range(30))
def test_everything_arrives_once_and_in_order_over_a_link_that_loses_repeats_and_reorders(seed):
    dice = random.Random(seed)
    sides = [Side(), Side()]
    for _ in range(600):
        side, other = dice.sample(sides, 2)
        action = dice.choice(["send", "tick", "lose", "repeat", *["take"] * 8])
        if action == "send":
            lane = dice.choice([MAIN_LANE, "a", "b"])
            side.sent.append(f"{lane:1}".encode() + dice.randbytes(dice.choice([4, 900, 30_000])))
            side.delivery.send(side.sent[-1], lane)
            other.incoming += side.delivery.due(0)
        elif action == "tick":
            other.incoming.append(side.delivery.tick())
        elif side.incoming:
            frame = side.incoming.pop(dice.randrange(min(dice.choice([1, 3]), len(side.incoming))))
            if action == "repeat":
                side.incoming.append(frame)
            if action != "lose":
                other.incoming += side.take(frame)

    for _ in range(3):
        for side, other in (sides, sides[::-1]):
            other.incoming.append(side.delivery.tick())
        while any(side.incoming for side in sides):
            for side, other in (sides, sides[::-1]):
                while side.incoming:
                    other.incoming += side.take(side.incoming.pop(0))
    for side, other in (sides, sides[::-1]):
        assert by_lane(side.got) == by_lane(other.sent)
        assert (side.delivery.backlog_bytes, side.delivery.backlog) == (0, [])


def test_one_loss_is_reported_once_however_many_frames_follow_it():
    receiver = Delivery()

    frames = [Data(offset, 0, MAIN_LANE, True, True) for offset in range(1, 50)]
    answers = [receiver.receive(frame, memoryview(b"x"), 0)[1] for frame in frames]

    assert sum(map(len, answers)) == 1


class Wire:
    """A link of some speed and delay with a queue of any length, on a make-believe clock."""

    def __init__(self, megabits, delay=0.003):
        self.link, self.megabits, self.now, self.longest_silence = MemberLink(), megabits, 0, 0
        self.sender, self.receiver = Side(self.link.delivery), Side()
        self._delay, self._free_at, self._heard_at = delay, 0, 0
        self._out, self._back = deque(), deque()

    def send(self, *payloads):
        for payload in payloads:
            self.link.send(payload)
        self._put(self.sender.delivery.due(self.now))

    def _put(self, frames):
        for frame in frames:
            seconds = (len(frame.payload) + 150) * 8 / (self.megabits * 1e6)
            self._free_at = max(self._free_at, self.now) + seconds
            self._out.append((self._free_at + self._delay, frame))

    def run_until(self, done):
        """Returns how long that took."""
        start = self.now
        while not done():
            queue = min(filter(None, (self._out, self._back)), key=lambda it: it[0][0])
            self.now, frame = queue.popleft()
            if queue is self._back:
                self._put(self.sender.take(frame, self.now))
                continue
            self.longest_silence = max(self.longest_silence, self.now - self._heard_at)
            self._heard_at = self.now
            self._back += [(self.now + self._delay, it) for it in self.receiver.take(frame)]
        return self.now - start

    @property
    def tags(self):
        return [unpack(payload).tag for payload in self.receiver.got]


CHUNK = pack_as(REPLY, bytes(MIB), (), 1)
STOP = pack(Interrupt(7), (0,))


@pytest.mark.parametrize(
    ("megabits", "delay"), [(0.5, 0.003), (10, 0.003), (10, 0.1), (100, 0.003), (1000, 0.001)]
)
def test_bulk_fills_a_link_of_any_speed_and_lets_stop_through_at_once(megabits, delay):
    wire, count = Wire(megabits, delay), max(2, int(megabits / 30), int(delay * 40))
    wire.send(*[CHUNK] * (count + 4))
    wire.run_until(lambda: len(wire.receiver.got) == 2)

    wire.send(STOP)
    assert wire.run_until(lambda: STOP in wire.receiver.got) < 0.6

    assert wire.longest_silence < 0.3
    wire.run_until(lambda: len(wire.receiver.got) >= 4)
    rest = count + 5 - len(wire.receiver.got)
    seconds = wire.run_until(lambda: len(wire.receiver.got) == count + 5)
    assert rest * MIB * 8 / seconds > 0.93 * megabits * 1e6


def test_a_fast_link_that_turns_slow_in_mid_transfer_is_never_silent_for_three_ticks():
    wire = Wire(1000)
    wire.send(*[CHUNK] * 16)
    wire.run_until(lambda: len(wire.receiver.got) == 8)

    wire.megabits = 0.5
    wire.run_until(lambda: len(wire.receiver.got) == 16)

    assert wire.longest_silence < 2.5


def test_a_link_that_has_rested_is_not_taken_to_be_as_fast_as_it_was():
    wire = Wire(1000)
    wire.send(*[CHUNK] * 8)
    wire.run_until(lambda: len(wire.receiver.got) == 8)
    wire.sender.take(wire.receiver.delivery.tick())
    for _ in range(2):
        wire.link.delivery.tick()

    wire.megabits = 0.5
    wire.send(CHUNK)
    wire.send(STOP)

    assert wire.run_until(lambda: STOP in wire.receiver.got) < 0.6


def test_a_message_overtakes_bulk_but_never_its_own_family():
    wire = Wire(10)
    write = pack(WriteChunk(1, 0, memoryview(bytes(100_000))), (0,), 1)
    last = pack(WriteChunk(1, 100_000, memoryview(b"end")), (0,), 2)

    wire.send(write, last, STOP)
    wire.run_until(lambda: len(wire.tags) == 3)

    assert wire.receiver.got == [STOP, write, last]


def test_a_large_cell_has_a_note_while_it_travels_and_stop_withdraws_it():
    wire, cell = Wire(0.5), Cell(7, 1, (0,), False)
    wire.send(pack(Execute(cell, "#" * 3_500_000), (0,)))
    wire.run_until(lambda: wire.now > 2)
    wire.link.tick()
    assert not wire.link.note
    wire.link.tick()
    assert wire.link.note == "still sending to it, 3.2 MiB to go."

    wire.send(STOP)

    assert wire.run_until(lambda: STOP in wire.receiver.got) < 0.6
    assert unpack(wire.receiver.got[0]).read(Execute) == Execute(cell, "raise KeyboardInterrupt")
