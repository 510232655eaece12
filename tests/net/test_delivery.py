import random

import pytest

from nbdist.net.delivery import Delivery
from nbdist.protocol.frames import Data


class Side:
    def __init__(self):
        self.delivery = Delivery()
        self.sent, self.got, self.incoming = [], [], []

    def take(self, frame, other):
        deliver, answers = self.delivery.receive(frame.header, len(frame.payload))
        if deliver:
            self.got.append(frame.payload)
        other.incoming += answers


@pytest.mark.parametrize("seed", range(30))
def test_everything_arrives_once_and_in_order_over_a_link_that_loses_repeats_and_reorders(seed):
    dice = random.Random(seed)
    sides = [Side(), Side()]
    for step in range(600):
        side, other = dice.sample(sides, 2)
        action = dice.choice(["send", "send", "tick", "take", "take", "take", "lose", "repeat"])
        if action == "send":
            side.sent.append(b"%d" % step)
            other.incoming.append(side.delivery.send(side.sent[-1]))
        elif action == "tick":
            other.incoming.append(side.delivery.tick())
        elif side.incoming:
            frame = side.incoming.pop(dice.randrange(min(3, len(side.incoming))))
            if action == "repeat":
                side.incoming.append(frame)
            if action != "lose":
                side.take(frame, other)
        assert side.got == other.sent[: len(side.got)]

    for _ in range(3):
        for side, other in (sides, sides[::-1]):
            other.incoming.append(side.delivery.tick())
        while any(side.incoming for side in sides):
            for side, other in (sides, sides[::-1]):
                while side.incoming:
                    side.take(side.incoming.pop(0), other)
    for side, other in (sides, sides[::-1]):
        assert side.got == other.sent
        assert side.delivery.backlog_bytes == 0


def test_one_loss_is_reported_once_however_many_frames_follow_it():
    receiver = Delivery()

    answers = [receiver.receive(Data(number, 0))[1] for number in range(2, 50)]

    assert sum(map(len, answers)) == 1


def test_a_large_payload_is_acknowledged_at_once():
    sender, receiver = Delivery(), Delivery()
    frame = sender.send(bytes(2**20))

    _, (answer,) = receiver.receive(frame.header, len(frame.payload))
    sender.receive(answer.header)

    assert sender.backlog == []
