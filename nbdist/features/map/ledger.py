"""One map in the notebook: its items, its results, and the ranks that ask for more."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.roster_events import RankEnded
from nbdist.cluster.runs import Run
from nbdist.errors import NbdistError
from nbdist.features.map import messages as m
from nbdist.features.map.dealing import Dealer
from nbdist.features.map.parcels import open_parcel, parcel_of
from nbdist.net.switchboard import Caller
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.protocol.messages import Interrupt

Letter = m.Turn | m.ReadItem | m.WriteResult


class Ledger:
    """All but `post` is for the thread that follows the run, where the user's code may run."""

    def __init__(self, host: ClusterHost, items: Sequence[Any], ranks: list[int]) -> None:
        self.dealer = Dealer(len(items), ranks)
        self.results: list[Any] = [None] * len(items)
        self.counts = dict.fromkeys(ranks, 0)
        self.failures: list[tuple[list[int], str]] = []  # The suspects, and what befell them.
        self.function: Packed | None = None
        self._host, self._items, self._ranks = host, items, ranks
        self._inbox: deque[Callable[[], None]] = deque()
        self._run: Run | None = None
        self._free: dict[int, Caller] = {}
        self._leaving: dict[int, Packed] = {}  # Each rank's large item.
        self._arriving: dict[int, Arriving] = {}  # Each rank's large result.
        self._is_closed = self._has_called_off = False

    def post(self, letter: Letter, caller: Caller) -> None:
        self._ring(lambda: self._read(letter, caller))

    def post_loss(self, loss: RankEnded) -> None:
        if loss.rank in self._ranks:
            self._ring(lambda: self._lose(loss))

    def _ring(self, step: Callable[[], None]) -> None:
        self._inbox.append(step)
        if self._run:
            self._run.bell.put(None)

    def attend(self, run: Run) -> bool:
        """Whether no more results are wanted."""
        self._run = run
        self._is_closed |= run.stopping
        self.read_inbox()
        absent = self._host.attendance.ranks_in("gone", among=self._ranks)
        for rank in list(self._free):
            if self._is_closed or self.dealer.is_complete:
                self._free.pop(rank).reply([])
            elif hand := self.dealer.deal(rank, time.monotonic(), absent):
                parcels = self._pack(rank, hand)
                self._free.pop(rank).reply(parcels)
        if self.dealer.is_complete:
            self._call_off_doubles(run)
        return self._is_closed or self.dealer.is_complete

    def read_inbox(self) -> None:
        while self._inbox:
            self._inbox[0]()  # If Stop falls in here, the step is taken again.
            self._inbox.popleft()

    def close(self) -> None:
        """Keep what has come, and send home whoever still waits."""
        self._is_closed = True
        self.read_inbox()
        while self._free:
            self._free.popitem()[1].reply([])

    def _read(self, letter: Letter, caller: Caller) -> None:
        if isinstance(letter, m.Turn):
            self._take_turn(letter, caller)
        elif isinstance(letter, m.ReadItem):
            packed = self.function if letter.item == m.FUNCTION else self._leaving[caller.rank]
            caller.reply(packed and packed.read(letter.offset))
        else:
            caller.answer(lambda: self._write(caller.rank, letter))

    def _write(self, rank: int, part: m.WriteResult) -> None:
        if part.offset == 0:
            self._arriving.pop(rank, None)
            self._arriving[rank] = Arriving(part.layout)
        self._arriving[rank].write(part.offset, part.data)

    def _take_turn(self, turn: m.Turn, caller: Caller) -> None:
        rank, finished = caller.rank, self.dealer.finished
        for parcel in turn.results:
            if parcel.item in finished:
                continue
            try:
                parts = None if parcel.data else self._arriving[rank]
                self.results[parcel.item] = open_parcel(parcel, parts)
            except NbdistError as error:
                self._fail([parcel.item], f"has a result that cannot reach the notebook: {error}")
            else:
                finished.add(parcel.item)
                self.counts[rank] += 1
        self._leaving.pop(rank, None)
        self._arriving.pop(rank, None)
        done = [parcel.item for parcel in turn.results if parcel.item in finished]
        self.dealer.hand_in(rank, done, turn.seconds)
        if turn.failed is not None:
            self._fail([turn.failed], "failed.")
        if turn.is_last:
            self._is_closed = True
        else:
            self._free[rank] = caller

    def _lose(self, loss: RankEnded) -> None:
        hand = self.dealer.hand_of(loss.rank)
        if hand and not loss.member.left:  # It might end every rank that it was given to.
            self._fail(hand, "was running when its rank ended, so no other rank was given it.")
        self.dealer.dismiss(loss.rank)
        self._free.pop(loss.rank, None)

    def _pack(self, rank: int, hand: list[int]) -> list[m.Parcel]:
        """As many of them as make one message."""
        parcels, size = [], 0
        for item in hand:
            try:
                packed = Packed({f"items[{item}]": self._items[item]})
            except NbdistError as error:
                self._fail([item], f"cannot be sent: {error}")
                break
            parcels.append(parcel := parcel_of(item, packed))
            if not parcel.data:
                self._leaving[rank] = packed
            if (size := size + packed.layout.size) > CHUNK_BYTES:
                break
        return parcels

    def _fail(self, items: list[int], how: str) -> None:
        self._is_closed = True
        if (items, how) not in self.failures:
            self.failures.append((items, how))

    def _call_off_doubles(self, run: Run) -> None:
        """A rank that came back may be at an item that another has finished, or the reverse."""
        if self.dealer.left_behind and not self._has_called_off:
            self._has_called_off = True
            busy = [it for it in self._ranks if self.dealer.hand_of(it)]
            ranks = run.execution.running & {*busy, *self.dealer.left_behind}
            self._host.messenger.send(ranks, Interrupt(run.cell.id))
