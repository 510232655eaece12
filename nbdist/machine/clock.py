"""The time of day, for timings. On Windows before Python 3.13, `time.time` takes 15.6 ms steps."""

import time
from collections.abc import Callable


class FineClock:
    """A fine counter with one offset, which changes only if the time of day leaves it behind."""

    def __init__(
        self, coarse: Callable[[], float], step: float, counter: Callable[[], float]
    ) -> None:
        self._coarse, self._step, self._counter = coarse, step, counter
        # At the start of a step the coarse clock is exact, so all processes find the same offset.
        before = coarse()
        while (start := coarse()) == before:
            pass
        self._offset = start - counter()

    def now(self) -> float:
        earliest, count, latest = self._coarse(), self._counter(), self._coarse() + self._step
        if not earliest <= count + self._offset <= latest:  # After sleep, or a clock that was set.
            self._offset = min(max(count + self._offset, earliest), latest) - count
        return count + self._offset


now = FineClock(time.time, time.get_clock_info("time").resolution, time.perf_counter).now
