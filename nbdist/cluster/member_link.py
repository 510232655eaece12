"""The notebook's end of its link to one member: delivery, liveness and the two clocks."""

import secrets
import time
from collections import deque
from dataclasses import dataclass, field

from nbdist.net.delivery import Delivery
from nbdist.protocol.frames import Pong

# Counted in the notebook's own ticks, so that the laptop's sleep is not held against a PC.
_SILENT_TICKS = 4


@dataclass(eq=False)
class MemberLink:
    epoch: int = field(default_factory=lambda: secrets.randbits(62) + 1)
    delivery: Delivery = field(default_factory=Delivery)
    silent_ticks: int = 0
    connected: bool = True
    _samples: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=16))

    @property
    def reachable(self) -> bool:
        return self.connected and self.silent_ticks < _SILENT_TICKS

    @property
    def delay(self) -> float | None:
        """The link's round trip, in seconds: the best of the last few."""
        return min((trip for trip, _ in list(self._samples)[-4:]), default=None)

    @property
    def clock_offset(self) -> float:
        """Its clock minus the notebook's, as of the quickest recent round trip."""
        return min(list(self._samples), default=(0.0, 0.0))[1]

    def on_pong(self, pong: Pong) -> None:
        trip = time.perf_counter() - pong.sent
        self._samples.append((trip, pong.clock - (time.time() - trip / 2)))
