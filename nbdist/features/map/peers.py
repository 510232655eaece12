"""Joins a rank's dealer to the other ranks' dealers, over a channel of the mesh."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from msgspec import msgpack

from nbdist.features.map.dealing import Dealer
from nbdist.features.map.messages import Answer, Claim
from nbdist.group.channels import Channel, Channels
from nbdist.group.held_interrupts import held_interrupts

# A rank that takes longer is asleep or holds the GIL, and so is claiming nothing itself.
_ANSWER_SECONDS = 0.5

FindUntouched = Callable[[int, list[int]], list[int]]  # Of a dead rank's hand. It may block.

_decode = msgpack.Decoder(Claim | Answer).decode


@contextlib.contextmanager
def dealing_with_peers(
    channels: Channels, dealer: Dealer, find_untouched: FindUntouched
) -> Iterator["SharedDealer"]:
    peers = None
    try:
        with held_interrupts:
            peers = channels.open("%dist_map", lambda it: SharedDealer(it, dealer, find_untouched))
        yield peers
    finally:
        with held_interrupts, channels.lock:
            if peers:
                peers.tell(dealer.leave())
                channels.close(peers.channel)


class SharedDealer:
    """The mesh's thread feeds the dealer while a task runs, so use it only within `dealer`."""

    def __init__(self, channel: Channel, dealer: Dealer, find_untouched: FindUntouched) -> None:
        self.channel, self._dealer, self._find_untouched = channel, dealer, find_untouched
        channel.is_patient = True
        channel.on_message, channel.on_gone = self._hear, self._note_deaths
        self._note_deaths()

    @contextlib.contextmanager
    def dealer(self) -> Iterator[Dealer]:
        with held_interrupts, self.channel.lock:
            self.channel.read()
            yield self._dealer

    def next_hand(self) -> list[int]:
        """Waits while the other ranks hold all that is left. Empty at the map's end."""
        while True:
            with self.dealer() as dealer:
                if dealer.is_over:
                    return []
                if claim := dealer.claim(time.monotonic()):
                    self.tell(claim)
                if not (claim and claim.hand):
                    self.channel.pause()
                    continue
                self._await_answers()
                dealer.begin()
                if hand := list(filter(dealer.holds, claim.hand)):
                    return hand

    def tell(self, claim: Claim) -> None:
        self.channel.send(self.channel.others, msgpack.encode(claim))

    def _await_answers(self) -> None:
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._dealer.is_answered and time.monotonic() < deadline:
            self.channel.pause()

    def _hear(self, rank: int, data: bytes) -> None:
        if answer := self._dealer.hear(rank, _decode(data), time.monotonic()):
            self.channel.send([rank], msgpack.encode(answer))

    def _note_deaths(self) -> None:
        for rank in self.channel.gone:
            if hand := self._dealer.lose(rank):
                threading.Thread(
                    target=self._release, args=(rank, hand), name="nbdist-maps", daemon=True
                ).start()

    def _release(self, rank: int, hand: list[int]) -> None:
        untouched = self._find_untouched(rank, hand)
        with self.channel.lock:
            self._dealer.release(rank, untouched)
