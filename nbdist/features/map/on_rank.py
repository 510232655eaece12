"""A rank's part in a map: it asks for items until there are none."""

import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from nbdist.errors import NbdistError
from nbdist.features.map import messages as m
from nbdist.features.map.dealing import HAND_SECONDS
from nbdist.features.map.items import pack_item, unpack_item
from nbdist.net.dispatcher import result_of
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.rank.rank_host import RankHost
from nbdist.transfer.copying import copy


def install(host: RankHost) -> None:
    host.serve(m.HasName, lambda it: it.name in host.namespace)
    host.serve_job(m.MapItems, lambda job: _MapWorker(host, job).work())


class _MapWorker:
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

    def _take_turn(self) -> list[m.PackedItem]:
        answer = self._host.call(self._turn)
        self._turn = m.Turn(self._job.map, [], 0.0)
        return result_of(answer)

    def _work_through(self, hand: list[m.PackedItem], function: Callable[[Any], Any]) -> None:
        turn, started, size = self._turn, time.perf_counter(), 0
        for entry in hand:
            turn.failed = entry.item
            packed = Packed({"result": function(self._receive(entry))})
            turn.results.append(self._send(entry.item, packed))
            turn.failed, turn.seconds = None, time.perf_counter() - started
            size += packed.layout.size
            if size > CHUNK_BYTES or turn.seconds > 2 * HAND_SECONDS:
                return  # They were not so small after all, so others may have the rest.

    def _receive(self, entry: m.PackedItem) -> Any:
        if entry.data:
            return unpack_item(entry, None)
        large = Arriving(entry.layout)
        copy(entry.transfer, self._host.to_notebook, large, entry.layout.size)
        return unpack_item(entry, large)

    def _send(self, item: int, packed: Packed) -> m.PackedItem:
        entry = pack_item(item, packed)
        if not entry.data:
            self._host.to_notebook.ask(m.ExpectResult(self._job.map, entry))
            copy(entry.transfer, packed, self._host.to_notebook, packed.layout.size)
        return entry
