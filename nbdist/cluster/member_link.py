"""The notebook's end of its link to one member: delivery, liveness and the two clocks."""

import secrets
import time
from collections import deque
from dataclasses import dataclass, field

from nbdist.machine import clock
from nbdist.net.delivery import MAIN_LANE, Delivery
from nbdist.net.lanes import lane_of
from nbdist.protocol.encoding import pack, tag_of, unpack
from nbdist.protocol.frames import Pong
from nbdist.protocol.messages import Execute, Interrupt
from nbdist.wording import name_size

# Counted in the notebook's own ticks, so that the laptop's sleep is not held against a PC.
_SILENT_TICKS = 4


@dataclass(eq=False)
class MemberLink:
    epoch: int = field(default_factory=lambda: secrets.randbits(62) + 1)
    delivery: Delivery = field(default_factory=Delivery)
    silent_ticks: int = 0
    connected: bool = True
    note: str = ""  # What a cell waits for on a slow link.
    _was_slow: bool = False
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

    def tick(self) -> None:
        self.silent_ticks += 1
        note = ""
        if self.delivery.is_behind:
            note = f"still sending to it, {name_size(self.delivery.main_bytes_waiting)} to go."
        elif arrived := self.delivery.main_bytes_arriving:
            note = f"its output is on the way, {name_size(arrived)} so far."
        self.note, self._was_slow = note if self._was_slow and self.reachable else "", bool(note)

    def send(self, payload: bytes) -> None:
        if MAIN_LANE in self.delivery.waiting:
            packet = unpack(payload)
            if packet.tag == tag_of(Interrupt):
                self._withdraw_code(packet.read(Interrupt).cell)
        self.delivery.send(payload, lane_of(payload, self.delivery.waiting))

    def _withdraw_code(self, cell_id: int) -> None:
        """Stop cannot overtake its cell. So a cell that has not left shrinks to one that stops."""
        for queued in self.delivery.waiting[MAIN_LANE]:
            packet = unpack(queued.payload)
            if packet.tag == tag_of(Execute) and (cell := packet.read(Execute).cell).id == cell_id:
                stopped = Execute(cell, "raise KeyboardInterrupt")
                self.delivery.substitute(queued, pack(stopped, packet.slots))

    def on_pong(self, pong: Pong) -> None:
        trip = time.perf_counter() - pong.sent
        self._samples.append((trip, pong.clock - (clock.now() - trip / 2)))
