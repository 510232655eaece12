"""An all-gather over a channel, which goes on without a rank that leaves."""

import contextlib
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import msgpack

from nbdist.errors import CollectiveError, CollectiveMismatch
from nbdist.features.together.accumulation import messages as m
from nbdist.features.together.accumulation.pieces import PieceSums, kept
from nbdist.features.together.accumulation.rounds import Rounds
from nbdist.group.channels import Channel, Channels
from nbdist.group.held_interrupts import held_interrupts
from nbdist.ranks import name_with_hosts

T = TypeVar("T")

_END = "the end of training"
_TIMED_BYTES = 64 << 10  # Less than this says nothing about the link.
_STOP_SECONDS = 20  # How long Stop waits for gradients that are on their way.
_decode = msgpack.Decoder(m.Message).decode
_open: "Lockstep | None" = None


class Received(NamedTuple):
    value: Any
    payload: Sequence[bytes]


class _Held(NamedTuple):
    header: m.Contribution
    payload: Sequence[bytes]


@contextlib.contextmanager
def lockstep(channels: Channels) -> Iterator["Lockstep"]:
    """A rank has one channel at a time, so an evaluation within a training shares its lockstep."""
    global _open
    if _open:
        yield _open
        return
    ranks = channels.open("the shared training", Lockstep)
    failure = "raised an error"
    try:
        _open = ranks
        yield ranks
        ranks.gather(_END)
        failure = ""
    finally:
        with held_interrupts, channels.lock:
            _open = None
            if failure:
                ranks.leave()
            channels.close(ranks.channel, failure)


class Lockstep:
    """All ranks make the same calls in the same order. The callbacks come with the lock."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.rank = channel, channel.rank
        self.seconds_per_byte = 0.0  # As the last large payload arrived.
        self._rounds: Rounds[_Held] = Rounds(channel.rank, channel.ranks)
        self._arriving: dict[int, tuple[m.Contribution, list[bytes], float]] = {}
        self._addends: dict[int, m.Addend] = {}  # By rank: what its next message is.
        self._sums: dict[int, PieceSums] = defaultdict(PieceSums)  # By round.
        self._leavers: set[int] = set()
        self._put_off: list[tuple[Collection[int], _Held]] = []
        self._last_with_payload = -1
        self._holds_stop = False
        channel.on_message, channel.on_gone = self._on_message, self._on_gone
        if channel.gone:
            self._on_gone()

    @property
    def members(self) -> list[int]:
        """The same on all ranks."""
        return self._rounds.members

    def name(self, *ranks: int) -> str:
        return name_with_hosts(ranks, self.channel.hosts)

    def values(self, topic: str, value: T) -> dict[int, T]:
        return {rank: it.value for rank, it in self.gather(topic, value).items()}

    def leaders(self, topic: str, value: T) -> T:
        """The lowest rank's."""
        return next(iter(self.values(topic, value).values()))

    def gather(
        self,
        topic: str,
        value: Any = None,
        payload: Sequence[bytes] = (),
        last: Collection[int] = (),
    ) -> dict[int, Received]:
        """By rank, in order. The ranks in `last` get this one's only once it has all of theirs.

        No piece of the payload may be empty, or change afterwards.
        """
        rounds = self._rounds
        header = m.Contribution(rounds.number, self.rank, topic, pickle.dumps(value), len(payload))
        own = _Held(header, payload)
        with held_interrupts, self.channel.lock:
            rounds.add(header.round, self.rank, own)
            self._send([rank for rank in self.channel.others if rank not in last], own)
            self._put_off.append((last, own))
            self._wait(is_last=topic == _END)
            self._send_put_off()
            held = rounds.finish()
            if len(held) > 2 and any(it.payload for it in held.values()):
                self._last_with_payload = header.round
                self.channel.send(self.channel.others, msgpack.encode(m.Finished(header.round)))
        first, *others = held
        for rank in others:
            if (theirs := held[rank].header.topic) != (ours := held[first].header.topic):
                raise CollectiveMismatch(
                    f"The ranks are out of step: {self.name(first)} is at {ours}, and "
                    f"{self.name(rank)} is at {theirs}. Give every rank the same data, and decide "
                    "when to stop or evaluate from what is equal on all, such as the step's number."
                )
        return {r: Received(pickle.loads(it.header.value), it.payload) for r, it in held.items()}

    def has_room(self, rank: int) -> bool:
        """Whether `send_addend` would return at once."""
        with held_interrupts, self.channel.lock:
            return self._has_room(rank)

    def send_addend(self, rank: int, span: range, kind: str, data: bytes) -> None:
        """Before a `gather`, after which that rank has it. Waits until there is room."""
        channel = self.channel
        with held_interrupts, channel.lock:
            while not (self._has_room(rank) or held_interrupts.pending()):
                channel.raise_if_failed()
                channel.pause()
            addend = m.Addend(self._rounds.number, span.start, span.stop, kind)
            for message in (msgpack.encode(addend), data):
                channel.send({rank} - channel.gone, message)

    def take_sums(self) -> PieceSums:
        """Of what the others sent to this rank before the last `gather`."""
        with held_interrupts, self.channel.lock:
            return self._sums.pop(self._rounds.number - 1, PieceSums())

    def hold_stop(self) -> None:
        """Others may step with the gradients that this rank sends next, and then so must it."""
        if not self._holds_stop:
            held_interrupts.__enter__()
            self._holds_stop = True

    def release_stop(self) -> None:
        if self._holds_stop:
            self._holds_stop = False
            held_interrupts.__exit__()

    def leave(self) -> None:
        """Needs the lock."""
        self._send_put_off()
        self.channel.send(self.channel.others, msgpack.encode(m.Leaving()))
        self.release_stop()

    def _has_room(self, rank: int) -> bool:
        """Ranks hold the last sums until all have them."""
        is_free = self._rounds.all_have(self._last_with_payload)
        return is_free and not self.channel.is_backed_up(rank)

    def _wait(self, is_last: bool) -> None:
        channel = self.channel
        while awaited := self._rounds.awaited(is_last):
            try:
                if held_interrupts.pending():
                    raise KeyboardInterrupt
                channel.wait(awaited[:1])  # One, so that the guard names a rank that never comes.
            except (KeyboardInterrupt, CollectiveError):
                is_ending = held_interrupts.pending() or channel.run.ended or self._leavers
                if not (self._holds_stop and is_ending and self._outlast()):
                    raise

    def _outlast(self) -> bool:
        """Whether the round ends in spite of Stop or a peer's error, as it may have for others."""
        deadline = time.monotonic() + _STOP_SECONDS
        while awaited := self._rounds.awaited():
            if self._leavers.intersection(awaited) or time.monotonic() > deadline:
                return False
            self.channel.pause()
        return True

    def _send(self, ranks: Collection[int], held: _Held) -> None:
        self.channel.send(ranks, msgpack.encode(held.header))
        for piece in held.payload:
            self.channel.send(ranks, piece)

    def _send_put_off(self) -> None:
        while self._put_off:
            ranks, held = self._put_off.pop()
            self._send([rank for rank in self.channel.others if rank in ranks], held)

    def _on_message(self, rank: int, data: bytes) -> None:
        if addend := self._addends.pop(rank, None):
            self._sums[addend.round].add(rank, addend, data)
        elif rank in self._arriving:
            self._on_piece(rank, data)
        elif isinstance(message := _decode(data), m.Addend):
            self._addends[rank] = message
        elif isinstance(message, m.Finished):
            self._rounds.note_finished(rank, message.round)
        elif isinstance(message, m.Flushed):
            self._rounds.flushed[rank] = message.gone
        elif isinstance(message, m.Leaving):
            self._leavers.add(rank)
        elif message.pieces:
            self._arriving[rank] = message, [], time.perf_counter()
        else:
            self._rounds.add(message.round, message.origin, _Held(message, ()))
        self.channel.wake()

    def _on_piece(self, rank: int, piece: bytes) -> None:
        header, payload, since = self._arriving[rank]
        is_own_thread = threading.get_ident() == self.channel.run.thread
        payload.append(piece if is_own_thread else kept(piece))
        if len(payload) == header.pieces:
            del self._arriving[rank]
            if (size := sum(map(len, payload))) >= _TIMED_BYTES:
                self.seconds_per_byte = (time.perf_counter() - since) / size
            self._rounds.add(header.round, header.origin, _Held(header, payload))

    def _on_gone(self) -> None:
        channel = self.channel
        for held in self._rounds.leave_behind(channel.gone):
            self._send(channel.others, held)
        channel.send(channel.others, msgpack.encode(m.Flushed(channel.gone)))
