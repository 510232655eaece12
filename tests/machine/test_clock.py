import time

import pytest

from nbdist.machine import clock

STEP = 0.015625


class Windows:
    """Each reading takes 10 µs."""

    def __init__(self):
        self.day, self.uptime = 1000.004, 5.0
        self.clock = clock.FineClock(self.coarse, STEP, lambda: self.uptime)

    def wait(self, seconds):
        self.day += seconds
        self.uptime += seconds

    def coarse(self):
        self.wait(1e-5)
        return self.day // STEP * STEP


def test_a_millisecond_is_measured_where_the_time_of_day_moves_in_steps():
    pc = Windows()
    for _ in range(40):
        pc.wait(0.001)
        assert pc.clock.now() == pytest.approx(pc.day, abs=1e-4)


@pytest.mark.parametrize("jump", [3600, -3600])
def test_it_follows_sleep_and_a_clock_that_is_set(jump):
    pc = Windows()

    pc.day += jump

    assert pc.clock.now() == pytest.approx(pc.day, abs=2 * STEP)


def test_it_tells_the_time_of_day():
    assert time.time() - 0.02 <= clock.now() <= time.time() + 0.02
