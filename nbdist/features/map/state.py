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
from nbdist.features.map.dealing import ItemDealer
from nbdist.features.map.items import pack_item, unpack_item
from nbdist.net.dispatcher import Caller
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.protocol.messages import Interrupt
from nbdist.transfer.ends import End

MapRequest = m.Turn | m.ExpectResult


class MapState:
    """All but `post` is for the thread that follows the run, where the user's code may run."""

    def __init__(self, host: ClusterHost, items: Sequence[Any], ranks: list[int]) -> None:
        self.dealer = ItemDealer(len(items), ranks)
        self.results: list[Any] = [None] * len(items)
        self.counts = dict.fromkeys(ranks, 0)
        self.failures: list[tuple[list[int], str]] = []  # The suspects, and what befell them.
        self._host, self._items, self._ranks = host, items, ranks
        self._inbox: deque[Callable[[], None]] = deque()
        self._run: Run | None = None
        self._free: dict[int, Caller] = {}
        self._transfers: dict[int | None, list[int]] = {}  # By rank. None has the function's.
        self._is_closed = self._has_called_off = False

    def post(self, request: MapRequest, caller: Caller) -> None:
        self._ring(lambda: self._read(request, caller))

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
        absent = self._host.membership.ranks_in("gone", among=self._ranks)
        for rank in list(self._free):
            if self._is_closed or self.dealer.is_complete:
                self._free.pop(rank).reply([])
            elif hand := self.dealer.deal(rank, time.monotonic(), absent):
                entries = self._pack(rank, hand)
                self._free.pop(rank).reply(entries)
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
        for rank in list(self._transfers):
            self._drop_transfers(rank)

    def open_transfer(self, rank: int | None, transfer: int, end: End) -> None:
        """It lasts until that rank's next turn, or the map's end."""
        self._transfers.setdefault(rank, []).append(transfer)
        self._host.transfers.open(transfer, end)

    def _drop_transfers(self, rank: int | None) -> None:
        for transfer in self._transfers.pop(rank, []):
            self._host.transfers.drop(transfer)

    def _read(self, request: MapRequest, caller: Caller) -> None:
        if isinstance(request, m.Turn):
            self._take_turn(request, caller)
        else:
            caller.answer(lambda: self._expect(caller.rank, request.result))

    def _expect(self, rank: int, result: m.PackedItem) -> None:
        self.open_transfer(rank, result.transfer, Arriving(result.layout))

    def _take_turn(self, turn: m.Turn, caller: Caller) -> None:
        rank, finished = caller.rank, self.dealer.finished
        for entry in turn.results:
            if entry.item in finished:
                continue
            try:
                large = None if entry.data else self._host.transfers.get(entry.transfer, Arriving)
                self.results[entry.item] = unpack_item(entry, large)
            except NbdistError as error:
                self._fail([entry.item], f"has a result that cannot reach the notebook: {error}")
            else:
                finished.add(entry.item)
                self.counts[rank] += 1
        self._drop_transfers(rank)
        done = [entry.item for entry in turn.results if entry.item in finished]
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

    def _pack(self, rank: int, hand: list[int]) -> list[m.PackedItem]:
        """As many of them as make one message."""
        entries, size = [], 0
        for item in hand:
            try:
                packed = Packed({f"items[{item}]": self._items[item]})
            except NbdistError as error:
                self._fail([item], f"cannot be sent: {error}")
                break
            entries.append(entry := pack_item(item, packed))
            if not entry.data:
                self.open_transfer(rank, entry.transfer, packed)
            if (size := size + packed.layout.size) > CHUNK_BYTES:
                break
        return entries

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
