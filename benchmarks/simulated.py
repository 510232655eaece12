"""Many make-believe ranks behind real links: `python -m benchmarks.simulated ADDRESS CODE RANKS`.

Each one prints the same line for any cell, so only the notebook's side is measured.
"""

import sys

from nbdist.agent.finding_notebook import find_notebook
from nbdist.agent.uplink import Uplink
from nbdist.features.checkpoints.messages import ListCheckpoints
from nbdist.net import keys
from nbdist.net.dispatcher import Caller, Dispatcher
from nbdist.net.loop import Loop
from nbdist.protocol import messages as m
from nbdist.protocol.encoding import pack, unpack
from nbdist.protocol.frames import Hello, Host
from nbdist.protocol.reports import Peer

RANKS_PER_MACHINE = 8


class Machine:
    def __init__(self, loop: Loop, number: int, address: str, port: int, key: bytes) -> None:
        self._host = Host(f"pc{number}", "Linux", "", "", address, address)
        self._board = Dispatcher()
        self._uplink = Uplink(loop, self, address, port + 1, key, keys.identity())
        for message in (m.Start, m.Shutdown):
            self._board.serve(message, lambda _: None)
        self._board.serve(m.GetLoad, lambda _: dict.fromkeys(range(RANKS_PER_MACHINE), m.Load()))
        for message in (ListCheckpoints, m.Connect, m.Form):
            self._board.serve(message, lambda _: [])
        self._board.serve(m.Seat, self._sit)
        self._board.on(m.Execute, self._execute)

    def hello(self) -> Hello:
        return Hello(self._host, RANKS_PER_MACHINE)

    def say(self, news: str) -> None:
        pass

    def on_welcome(self) -> None:
        pass

    def on_refusal(self, reason: str) -> None:
        sys.exit(reason)

    def on_payload(self, payload: memoryview) -> None:
        packet = unpack(payload)
        for slots in [(slot,) for slot in packet.slots] or [()]:
            self._slots = slots
            self._board.dispatch(packet, None, Caller(self._uplink.send, slots, packet.call))

    def _sit(self, seat: m.Seat) -> m.Seated:
        peer = Peer(seat.rank, seat.host, seat.address, 1, b"")
        return m.Seated(peer, "2", "cpu", "", "", False, "", 1, None)

    def _execute(self, execute: m.Execute, _: Caller) -> None:
        cell = execute.cell.id
        for message in (m.Text(cell, "stdout", "the same\n"), m.CellEnd(cell, "finished")):
            self._uplink.send(pack(message, self._slots))


def main(endpoint: str, code: str, ranks: str) -> None:
    address, _, port = endpoint.partition(":")
    key = find_notebook((address, int(port)), code, "simulated", lambda news: None).key
    loop = Loop()
    for number in range(int(ranks) // RANKS_PER_MACHINE):
        Machine(loop, number, address, int(port), key)
    loop.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
