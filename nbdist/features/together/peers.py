"""What a rank tells and hears from the others during one pass.

Messages are read on whichever thread reads the mesh, with its lock. So batches are passed on even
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
from nbdist.features.together.dealing import BatchDealer
from nbdist.features.together.merging import WeightMerger
from nbdist.group.channels import Channel
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.models.training_state import StatePart

OPENING, CLOSING = 0, 1
_decode = msgpack.Decoder(m.Message).decode


class Agreed(NamedTuple):
    source: int  # The rank whose parts all now hold.
    all_stats: dict[int, m.PassStats]
    checksums: dict[str, int]


class Peers:
    def __init__(self, channel: Channel, batches: int | None) -> None:
        self.channel, self.rank = channel, channel.rank
        self.dealer = BatchDealer(channel.rank, channel.ranks, batches)
        self.gone_before = tuple(channel.gone)
        self.is_broken_off = False
        self.waited = 0.0
        self._fingerprints: dict[int, m.Fingerprint] = {}
        self._agreements = Agreement(channel.rank), Agreement(channel.rank)
        self._copies: dict[int, list[m.StateCopy]] = defaultdict(list)
        self._merger: WeightMerger | None = None
        self._early: list[tuple[int, m.BatchUpdate | m.Delta]] = []
        channel.on_message, channel.on_gone = self._on_message, self._on_gone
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
        """For one message from the ranks that are awaited. False if none is."""
        with self.locked():
            if ranks := awaited():
                began = time.perf_counter()
                self.channel.wait(ranks)
                self.waited += time.perf_counter() - began
        return bool(ranks)

    def _on_message(self, rank: int, data: bytes) -> None:
        message = _decode(data)
        if isinstance(message, m.Fingerprint):
            self._fingerprints[rank] = message
        elif isinstance(message, m.StateReport):
            self._agreements[message.stage].reports[rank] = message
        elif isinstance(message, m.StateCopy):
            self._copies[message.stage].append(message)
        elif isinstance(message, m.BreakOff):
            self.is_broken_off = True
        else:
            self._on_work(rank, message)
        self.channel.wake()

    def _on_work(self, rank: int, message: m.BatchUpdate | m.Delta) -> None:
        if self._merger is None:
            self._early.append((rank, message))
        elif isinstance(message, m.Delta):
            self._merger.receive(rank, message)
        else:
            self.tell(self.dealer.receive(rank, message, time.perf_counter()))

    def _on_gone(self) -> None:
        if self._merger:
            self.tell(self.dealer.leave_behind(self.channel.gone))

    def _on_tick(self) -> None:
        self.tell(self.dealer.tick(time.perf_counter()))

    def swap_fingerprints(self, fingerprint: m.Fingerprint) -> dict[int, m.Fingerprint]:
        with self.locked():
            self._fingerprints[self.rank] = fingerprint
            self.tell([fingerprint])
        # One at a time, so that the guard names a rank that will never come.
        while self.wait(
            lambda: [r for r in self.channel.others if r not in self._fingerprints][:1]
        ):
            pass
        return {rank: self._fingerprints[rank] for rank in [self.rank, *self.channel.others]}

    def start_work(self, merger: WeightMerger) -> None:
        with self.locked():
            self._merger = merger
            for early in self._early:
                self._on_work(*early)
            self._early.clear()
            self._on_gone()

    def coming(self, count: int) -> list[int]:
        with self.locked():
            return list(islice(self.dealer.hand, count))

    def closing(self) -> set[int]:
        """The ranks that are done with the rounds. All of their deltas have arrived."""
        return set(self._agreements[CLOSING].reports)

    def agree(
        self, stage: int, claim: tuple[int, ...], stats: m.PassStats, parts: Mapping[str, StatePart]
    ) -> Agreed:
        """Make the parts equal on all ranks."""
        agreement, channel = self._agreements[stage], self.channel
        checksums = {name: part.checksum for name, part in parts.items()}
        with self.locked():
            own = m.StateReport(stage, claim, stats, sorted(channel.gone), checksums)
            agreement.reports[self.rank] = own
            self.tell([own])
        while True:
            with self.locked():
                copies, due = self._copies.pop(stage, []), {}
                if not copies:
                    if own.gone != sorted(channel.gone):
                        self.tell([own := agreement.announce(gone=sorted(channel.gone))])
                    others = channel.others
                    if not (awaited := agreement.awaited(others)):
                        self.tell([agreement.announce(is_settled=True)])
                        all_stats = {r: agreement.reports[r].stats for r in [self.rank, *others]}
                        return Agreed(agreement.leader(others) or 0, all_stats, own.checksums)
                    if not (due := dict(agreement.copies_due(others))):
                        channel.wait(awaited)
            for rank, names in due.items():
                dumps = {name: (own.checksums[name], parts[name].dump()) for name in names}
                data = msgpack.encode(m.StateCopy(stage, dumps))
                with self.locked():
                    channel.send([rank], data)
            if copies:
                copied = {name: part for copy in copies for name, part in copy.parts.items()}
                with held_interrupts:  # Stop must not leave half of each model.
                    for name, (_, data) in copied.items():
                        parts[name].load(data)
                checksums = own.checksums | {name: it for name, (it, _) in copied.items()}
                with self.locked():
                    self.tell([own := agreement.announce(checksums=checksums)])
