"""A rank's talk with the others during one pass: joins the pure decisions to a channel.

Letters are read on whichever thread reads the mesh, with its lock. So batches are passed on even
while this rank computes. Whatever touches tensors waits for the cell's own thread.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from msgspec import msgpack

from nbdist.features.together import messages as m
from nbdist.features.together.agreement import Agreement
from nbdist.features.together.dealing import Dealer
from nbdist.features.together.exchange import Exchange
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.models.training_state import StatePart
from nbdist.group.post import Channel

OPENING, CLOSING = 0, 1
_decode = msgpack.Decoder(m.Message).decode


class Agreed(NamedTuple):
    source: int  # The rank whose parts all now hold.
    accounts: dict[int, m.Account]
    checksums: dict[str, int]


class Company:
    def __init__(self, channel: Channel, batches: int) -> None:
        self.channel, self.rank = channel, channel.rank
        self.dealer = Dealer(channel.rank, channel.ranks, batches)
        self.gone_before = tuple(channel.gone)
        self.is_broken_off = False
        self.waited = 0.0
        self._hellos: dict[int, m.Hello] = {}
        self._agreements = Agreement(channel.rank), Agreement(channel.rank)
        self._fills: dict[int, list[m.Fill]] = defaultdict(list)
        self._exchange: Exchange | None = None
        self._early: list[tuple[int, m.Note | m.Piece]] = []
        channel.on_letter, channel.on_gone = self._on_letter, self._on_gone
        channel.on_tick = self._on_tick

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with held_interrupts, self.channel.lock:
            yield

    def tell(self, messages: Iterable[m.Message]) -> None:
        """Needs the lock."""
        for message in messages:
            self.channel.send(self.channel.others, msgpack.encode(message))

    def wait(self, awaited: Callable[[], Collection[int]]) -> bool:
        """For one piece of news from the ranks that are awaited. False if none is."""
        with self.locked():
            if ranks := awaited():
                began = time.perf_counter()
                self.channel.wait(ranks)
                self.waited += time.perf_counter() - began
        return bool(ranks)

    def _on_letter(self, rank: int, data: bytes) -> None:
        message = _decode(data)
        if isinstance(message, m.Hello):
            self._hellos[rank] = message
        elif isinstance(message, m.Holding):
            self._agreements[message.stage].holdings[rank] = message
        elif isinstance(message, m.Fill):
            self._fills[message.stage].append(message)
        elif isinstance(message, m.BreakOff):
            self.is_broken_off = True
        else:
            self._on_work(rank, message)
        self.channel.wake()

    def _on_work(self, rank: int, message: m.Note | m.Piece) -> None:
        if self._exchange is None:
            self._early.append((rank, message))
        elif isinstance(message, m.Piece):
            self._exchange.receive(rank, message)
        else:
            self.tell(self.dealer.receive(rank, message, time.perf_counter()))

    def _on_gone(self) -> None:
        if self._exchange:
            self.tell(self.dealer.leave_behind(self.channel.gone))

    def _on_tick(self) -> None:
        self.tell(self.dealer.tick(time.perf_counter()))

    def greet(self, hello: m.Hello) -> dict[int, m.Hello]:
        with self.locked():
            self._hellos[self.rank] = hello
            self.tell([hello])
        # One at a time, so that the guard names a rank that will never come.
        while self.wait(lambda: [r for r in self.channel.others if r not in self._hellos][:1]):
            pass
        return {rank: self._hellos[rank] for rank in [self.rank, *self.channel.others]}

    def start_work(self, exchange: Exchange) -> None:
        with self.locked():
            self._exchange = exchange
            for early in self._early:
                self._on_work(*early)
            self._early.clear()
            self._on_gone()

    def coming(self, count: int) -> list[int]:
        with self.locked():
            return list(islice(self.dealer.hand, count))

    def closing(self) -> set[int]:
        """The ranks that are done with the rounds. All of their pieces have arrived."""
        return set(self._agreements[CLOSING].holdings)

    def agree(
        self, stage: int, claim: tuple[int, ...], account: m.Account, parts: Mapping[str, StatePart]
    ) -> Agreed:
        """Make the parts equal on all ranks."""
        agreement, channel = self._agreements[stage], self.channel
        checksums = {name: part.checksum for name, part in parts.items()}
        with self.locked():
            own = m.Holding(stage, claim, account, sorted(channel.gone), checksums)
            agreement.holdings[self.rank] = own
            self.tell([own])
        while True:
            with self.locked():
                fills, due = self._fills.pop(stage, []), {}
                if not fills:
                    if own.gone != sorted(channel.gone):
                        self.tell([own := agreement.announce(gone=sorted(channel.gone))])
                    others = channel.others
                    if not (awaited := agreement.awaited(others)):
                        self.tell([agreement.announce(is_settled=True)])
                        accounts = {r: agreement.holdings[r].account for r in [self.rank, *others]}
                        return Agreed(agreement.leader(others) or 0, accounts, own.checksums)
                    if not (due := dict(agreement.fills_due(others))):
                        channel.wait(awaited)
            for rank, names in due.items():
                dumps = {name: (own.checksums[name], parts[name].dump()) for name in names}
                data = msgpack.encode(m.Fill(stage, dumps))
                with self.locked():
                    channel.send([rank], data)
            if fills:
                filled = {name: part for fill in fills for name, part in fill.parts.items()}
                with held_interrupts:  # Stop must not leave half of each model.
                    for name, (_, data) in filled.items():
                        parts[name].load(data)
                checksums = own.checksums | {name: it for name, (it, _) in filled.items()}
                with self.locked():
                    self.tell([own := agreement.announce(checksums=checksums)])
