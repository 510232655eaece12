"""The ranks of a group bring their machines' copies into step, with no word from the notebook.

The first rank in each working folder speaks for it. All make the same collective calls, whatever
goes wrong on one disk, so that an error reaches them together.
"""

import itertools
import sys
import threading
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct

from nbdist.errors import NbdistError, describe
from nbdist.features.share import messages as m
from nbdist.features.share.carrying import Carriage, Desk
from nbdist.protocol.encoding import Request, reply_type
from nbdist.protocol.text import encode_escaping

R = TypeVar("R")

_BATCH_BYTES = 8 * 2**20
_FIRST_BYTES = 1024  # What fits here takes one call, and anything longer two.
_TAG = 2**31 - 77
_ROUNDS = 4  # Each spreads what the receivers themselves changed in the one before.

Heard = dict[str, int]  # By the name of another copy: the serial up to which this one is in step.


class _Standing(Struct, array_like=True):
    copy: str
    serial: int
    heard: Heard


class _Word(Struct, array_like=True):
    standings: list[_Standing]  # By share. Empty from a rank that speaks for nobody.
    problem: str
    has_news: bool


class Meeting:
    def __init__(
        self,
        group: dist.ProcessGroup | None,
        device: torch.device,
        desks: list[tuple[Desk, Heard]],
        who: str,
    ) -> None:
        self._group, self._device, self._desks, self._who = group, device, desks, who
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self._me = dist.get_rank()
        # A checkpoint that is saved by a thread may hold its meeting during a barrier's.
        self._tag = _TAG + (threading.current_thread() is threading.main_thread())
        self._problem, self._has_news = "", False

    def hold(self) -> None:
        try:
            for desk, _ in self._desks:
                desk(m.Scan("", amid_writes=False))  # The agent's own scan tells what is left out.
        except (NbdistError, OSError) as error:
            self._problem = describe(error)
        words = self._confer()
        for _ in range(_ROUNDS):
            self._has_news = False
            trips = _trips(words)
            if not trips:
                return
            for share, source, target in trips:
                if self._me == source:
                    self._serve(self._desks[share][0], target)
                elif self._me == target:
                    self._fetch(share, source, words[source].standings[share].copy)
            words = self._confer()
            if not any(word.has_news for word in words.values()):
                return

    def _confer(self) -> dict[int, _Word]:
        standings = [
            _Standing(desk.copy.ledger.copy, desk.copy.ledger.serial, heard)
            for desk, heard in self._desks
        ]
        problem = f"{self._who}: {self._problem}" if self._problem else ""
        gathered = self._gather(encode_escaping(_Word(standings, problem, self._has_news)))
        words = [msgspec.msgpack.decode(data, type=_Word) for data in gathered]
        if problems := [word.problem for word in words if word.problem]:
            raise NbdistError(
                "\n".join(["The shared folders are not the same on all machines.", *problems])
            )
        return dict(zip(self._members, words, strict=True))

    def _fetch(self, share: int, source: int, copy: str) -> None:
        def ask(request: Request[R], /) -> R:
            self._send(source, request)
            failure, answer = self._receive(source, tuple[str, msgspec.Raw])
            if failure:
                raise NbdistError(f"rank {source}: {failure}")
            return msgspec.msgpack.decode(answer, type=reply_type(type(request)))

        desk, heard = self._desks[share]
        carriage = Carriage("", ask, desk, _BATCH_BYTES)
        try:
            heard[copy] = carriage.carry(heard.get(copy, 0))
        except (NbdistError, OSError) as error:
            self._problem = describe(error)
        finally:
            desk.receiver.close()
        self._send(source, None)
        for note in carriage.notes:
            print(note, file=sys.stderr)
        self._has_news |= carriage.has_news
        if carriage.lacks_files:
            self._problem = next(iter(carriage.problems.values()))

    def _serve(self, desk: Desk, target: int) -> None:
        forms = m.ListChanges | m.ReadClock | m.MatchBeginnings | m.Read | None
        while request := self._receive(target, forms):
            try:
                answer = "", desk(request)
            except (NbdistError, OSError) as error:
                answer = describe(error), None
            self._send(target, answer)

    def _gather(self, data: bytes) -> list[bytearray]:
        def swap(tensor: torch.Tensor) -> list[bytearray]:
            parts = [torch.empty_like(tensor) for _ in self._members]
            dist.all_gather(parts, tensor, self._group)
            return [_bytes_of(part) for part in parts]

        framed = len(data).to_bytes(8, "big") + data
        parts = swap(self._tensor(framed[:_FIRST_BYTES], _FIRST_BYTES))
        ends = [8 + int.from_bytes(part[:8], "big") for part in parts]
        if max(ends) > _FIRST_BYTES:
            parts = swap(self._tensor(framed, max(ends)))
        return [part[8:end] for part, end in zip(parts, ends, strict=True)]

    def _send(self, rank: int, value: object) -> None:
        data = encode_escaping(value)
        for part in (len(data).to_bytes(8, "big"), data):
            dist.send(self._tensor(part, len(part)), rank, self._group, self._tag)

    def _receive(self, rank: int, form: Any) -> Any:
        size = int.from_bytes(self._take(rank, 8), "big")
        return msgspec.msgpack.decode(self._take(rank, size), type=form)

    def _take(self, rank: int, size: int) -> bytearray:
        tensor = torch.empty(size, dtype=torch.uint8, device=self._device)
        dist.recv(tensor, rank, self._group, self._tag)
        return _bytes_of(tensor)

    def _tensor(self, data: bytes, size: int) -> torch.Tensor:
        padded = bytearray(data.ljust(size, b"\0"))
        return torch.frombuffer(padded, dtype=torch.uint8).to(self._device)


def _bytes_of(tensor: torch.Tensor) -> bytearray:
    data = bytearray(len(tensor))
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return data


def _trips(words: dict[int, _Word]) -> list[tuple[int, int, int]]:
    """Each share, source and target between which there is news, in an order that all agree on."""
    speakers = {rank: word.standings for rank, word in words.items() if word.standings}
    return [
        (share, source, target)
        for source, target in itertools.permutations(speakers, 2)
        for share, (theirs, mine) in enumerate(zip(speakers[source], speakers[target], strict=True))
        if theirs.copy != mine.copy and mine.heard.get(theirs.copy, 0) < theirs.serial
    ]
