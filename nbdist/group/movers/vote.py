"""Asks all of a call's ranks, over the mesh, whether a step went well."""

from nbdist.group.coordinator import Coordinator
from nbdist.group.rules.calls import Call
from nbdist.group.rules.messages import StoreValue


class Vote:
    """Each rank votes at most once, so all come to the same result."""

    def __init__(self, coordinator: Coordinator, call: Call, step: str) -> None:
        self._coordinator, self._call, self._step = coordinator, call, step
        self._no = f"{step}: no"

    @property
    def has_a_no(self) -> bool:
        return self._no in (self._call.entries or ())

    def all_say_yes(self, yes: bool) -> bool:
        coordinator, call = self._coordinator, self._call
        awaited = {f"{self._step}: {rank}" for rank in call.ranks if rank != coordinator.rank}
        vote = StoreValue(call.key, f"{self._step}: {coordinator.rank}" if yes else self._no, b"")
        with coordinator.lock:
            for rank in call.ranks:
                coordinator.send(rank, vote)
            while yes and not self.has_a_no:
                if awaited.issubset(call.entries or ()):
                    return True
                coordinator.pause(call)
        return False
