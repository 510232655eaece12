"""A rank's part in pushes and pulls.

Chunks move on the listener's thread. Only the main thread touches variables.
"""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import NbdistError
from nbdist.features.values import messages as m
from nbdist.net.dispatcher import Caller
from nbdist.packing.layout import Layout
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.messages import HoldsVariables
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    host.output_hooks.if_too_large = "Fetch the value with %dist_pull."
    _Values(host)


class _Push(Arriving):
    variables: dict[str, Any]  # Once they are unpacked.


class _Values:
    def __init__(self, host: RankHost) -> None:
        self._host, self._namespace, self._transfers = host, host.namespace, host.transfers
        host.serve(m.ExpectValue, self._expect)
        host.errands.serve(m.UnpackValue, "the unpickling of a push", self._unpack)
        host.on(m.AssignValue, self._assign)
        host.errands.serve(m.PackValue, "the pickling of a pull", self._pack)

    def _expect(self, request: m.ExpectValue) -> None:
        self._transfers.open(request.transfer, _Push(request.layout, request.copies))

    def _unpack(self, request: m.UnpackValue) -> None:
        push = self._transfers.get(request.transfer, _Push)
        push.variables = push.unpack()

    def _assign(self, request: m.AssignValue, caller: Caller) -> None:
        # Taken now, as Stop may drop the transfer before the main thread is free.
        variables = self._transfers.get(request.transfer, _Push).variables

        def assign() -> None:
            self._namespace.update(variables)
            self._host.send(HoldsVariables())

        self._host.on_main(lambda: caller.answer(assign))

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
        self._transfers.open(request.transfer, packed := Packed({request.name: value}))
        return packed.layout
