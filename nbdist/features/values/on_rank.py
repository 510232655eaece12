"""A rank's part in pushes and pulls.

Chunks move on the listener's thread. Only the main thread touches variables.
"""

from typing import Any, TypeVar

from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import NbdistError
from nbdist.features.values import messages as m
from nbdist.packing.layout import Layout
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.messages import HoldsVariables
from nbdist.rank.main_thread import Step
from nbdist.rank.rank_host import RankHost

T = TypeVar("T")


def install(host: RankHost) -> None:
    _Values(host)


class _Values:
    def __init__(self, host: RankHost) -> None:
        self._host, self._namespace = host, host.namespace
        self._transfers: dict[int, Arriving | Packed | dict[str, Any]] = {}
        host.serve(m.ExpectValue, self._expect)
        host.serve(m.WriteValue, self._write)
        host.errands.serve(m.UnpackValue, "the unpickling of a push", self._unpack)
        host.serve(m.AssignValue, self._assign, host.on_main)
        host.errands.serve(m.PackValue, "the pickling of a pull", self._pack)
        host.serve(m.ReadValue, lambda it: self._at(it.transfer, Packed).read(it.offset))
        host.on(m.DropValue, lambda it, _: host.on_main(self._dropper(it.transfer)))

    def _at(self, transfer: int, stage: type[T]) -> T:
        if not isinstance(found := self._transfers.get(transfer), stage):
            raise NbdistError("it was restarted during the transfer: run that again.")
        return found

    def _expect(self, request: m.ExpectValue) -> None:
        self._transfers[request.transfer] = Arriving(request.layout, request.copies)

    def _write(self, chunk: m.WriteValue) -> None:
        self._at(chunk.transfer, Arriving).write(chunk.offset, chunk.data)

    def _unpack(self, request: m.UnpackValue) -> None:
        self._transfers[request.transfer] = self._at(request.transfer, Arriving).unpack()

    def _assign(self, request: m.AssignValue) -> None:
        self._namespace.update(self._at(request.transfer, dict))
        self._host.send(HoldsVariables())

    def _pack(self, request: m.PackValue) -> Layout:
        name, *attributes = request.name.split(".")
        if name not in self._namespace:
            raise NbdistError(
                f"there is no variable {name} there: set it in a %%distributed cell, "
                "or name the ranks that have it with --ranks."
            )
        value = self._namespace[name]
        for attribute in attributes:
            value = getattr(value, attribute)
        if isinstance(value, DistributedDataParallel):  # The wrapper cannot leave its group.
            value = value.module
        packed = self._transfers[request.transfer] = Packed({request.name: value})
        return packed.layout

    def _dropper(self, transfer: int | None) -> Step:
        # Chosen now, but done in turn: the main thread may still be working on the transfer.
        ended = list(self._transfers) if transfer is None else [transfer]

        def drop() -> None:
            for each in ended:
                self._transfers.pop(each, None)

        return drop
