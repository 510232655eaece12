"""A loader without indices, for merging weights. Every rank reads it all, a little ahead."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbdist.errors import CollectiveMismatch, NbdistError
from nbdist.features.together.accumulation.batches import figures_of
from nbdist.features.together.accumulation.lockstep import lockstep
from nbdist.features.together.opening import naming_counters
from nbdist.features.together.peers import Peers
from nbdist.features.together.randomness import seeded
from nbdist.group.channels import Channels
from nbdist.group.rules.phrases import INTACT

_AHEAD = 8  # Batches for each rank, which are held until one has taken them.
_REMEDY = "Give every rank the whole stream, in one order: nbdist.together divides it itself."


class StreamLoader:
    def __init__(self, loader: DataLoader[Any], channels: Channels) -> None:
        """Compares the ranks' first batches."""
        self._held: dict[int, Any] = {}
        self._count, self._has_ended = 0, False
        with lockstep(channels) as ranks:
            # One seed for all, or a stream that shuffles would come in each rank's own order.
            own_seed = int(torch.randint(1 << 31, (), device="cpu"))
            with naming_counters(ranks.channel):
                self._seed = ranks.leaders("a stream's seed", own_seed)
            with seeded(self._seed):
                self._batches: Iterator[Any] = iter(loader)
            self._read()
            figures = ranks.values("a stream's first batch", figures_of(self._held.get(0)))
            (first, one), *others = figures.items()
            if odd := [rank for rank, theirs in others if not one.matches(theirs)]:
                raise CollectiveMismatch(
                    f"nbdist.together took no step, because the streams of {ranks.name(first)} and "
                    f"{ranks.name(*odd)} begin with other batches.\n{_REMEDY} {INTACT}"
                )

    def dealt_by(self, peers: Peers) -> "StreamLoader":
        self._peers = peers
        return self

    def read_ahead(self, wanted: int = 0) -> None:
        """Tells the dealer of new batches, and forgets those that are done."""
        peers, dealer = self._peers, self._peers.dealer
        wanted = max(wanted, len(dealer.done) + _AHEAD * len(peers.channel.ranks))
        while True:
            self._held = {at: it for at, it in self._held.items() if at not in dealer.done}
            if self._has_ended or self._count >= wanted:
                break
            self._read()
        with peers.locked():
            peers.tell(dealer.extend(self._count, self._has_ended))
        if dealer.length is not None and dealer.length < dealer.count:
            raise NbdistError(
                f"nbdist.together ended the pass, because one rank's stream ends after "
                f"{dealer.length:,} batches, and another's goes on.\n{_REMEDY}"
            )

    def load(self, batch: int) -> Any:
        self.read_ahead(batch + 1)
        return self._held.pop(batch)

    def close(self) -> None:
        """Its workers end with the iterator."""
        self._held, self._batches = {}, iter(())

    def _read(self) -> None:
        try:
            with seeded(f"{self._seed} {self._count}"):
                self._held[self._count] = next(self._batches)
            self._count += 1
        except StopIteration:
            self._has_ended = True
