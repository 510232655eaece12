"""A rank's part in a map: it asks for items until there are none."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from operator import attrgetter
from typing import Any, TypeVar

from nbdist.errors import NbdistError
from nbdist.features.map import messages as m
from nbdist.features.map.dealing import HAND_SECONDS
from nbdist.features.map.parcels import open_parcel, parcel_of
from nbdist.net.switchboard import result_of
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.protocol.encoding import Request
from nbdist.rank.rank_host import RankHost

R = TypeVar("R")

_PARTS_IN_FLIGHT = 3


def install(host: RankHost) -> None:
    host.serve(m.HasName, lambda it: it.name in host.namespace)
    host.serve_job(m.MapItems, lambda job: _Shift(host, job).work())


class _Shift:
    def __init__(self, host: RankHost, job: m.MapItems) -> None:
        self._host, self._job = host, job
        self._turn = m.Turn(job.map, [], 0.0)  # What is finished, and not yet handed in.

    def work(self) -> None:
        try:
            function = self._function()
            while hand := self._take_turn():
                self._work_through(hand, function)
        except BaseException:
            self._turn.is_last = True
            self._host.send(self._turn)
            raise

    def _function(self) -> Callable[[Any], Any]:
        if self._job.function:
            return self._receive(self._job.function)
        name, _, attributes = self._job.name.partition(".")
        found = self._host.namespace[name]
        function = attrgetter(attributes)(found) if attributes else found
        if not callable(function):
            raise NbdistError(
                f"{self._job.name} is a {type(function).__name__} there: name a function."
            )
        return function

    def _take_turn(self) -> list[m.Parcel]:
        answer = self._host.call(self._turn)
        self._turn = m.Turn(self._job.map, [], 0.0)
        return result_of(answer)

    def _work_through(self, hand: list[m.Parcel], function: Callable[[Any], Any]) -> None:
        turn, started, size = self._turn, time.perf_counter(), 0
        for parcel in hand:
            turn.failed = parcel.item
            packed = Packed({"result": function(self._receive(parcel))})
            turn.results.append(self._send(parcel.item, packed))
            turn.failed, turn.seconds = None, time.perf_counter() - started
            size += packed.layout.size
            if size > CHUNK_BYTES or turn.seconds > 2 * HAND_SECONDS:
                return  # They were not so small after all, so others may have the rest.

    def _receive(self, parcel: m.Parcel) -> Any:
        if parcel.data:
            return open_parcel(parcel, None)
        parts, offsets = Arriving(parcel.layout), range(0, parcel.layout.size, CHUNK_BYTES)
        requests = (m.ReadItem(self._job.map, parcel.item, offset) for offset in offsets)
        for offset, data in zip(offsets, self._ask(requests), strict=True):
            parts.write(offset, data)
        return open_parcel(parcel, parts)

    def _send(self, item: int, packed: Packed) -> m.Parcel:
        parcel = parcel_of(item, packed)
        if not parcel.data:
            parts = (
                m.WriteResult(self._job.map, item, packed.layout, offset, packed.read(offset))
                for offset in range(0, packed.layout.size, CHUNK_BYTES)
            )
            list(self._ask(parts))
        return parcel

    def _ask(self, requests: Iterable[Request[R]]) -> Iterator[R]:
        flying: deque[Future[R]] = deque()
        for request in requests:
            flying.append(self._host.call(request))
            if len(flying) == _PARTS_IN_FLIGHT:
                yield result_of(flying.popleft())
        yield from map(result_of, flying)
