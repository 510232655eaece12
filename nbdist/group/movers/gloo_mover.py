"""Moves large, checked, contiguous host memory with Gloo.

Gloo repeats nothing that a broken connection lost. So across a network the inputs are kept until
every member has said that the transfer ended well; if one says otherwise, all do it again over the
mesh.
"""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from nbdist.errors import first_line
from nbdist.group.coordinator import SLICE, Coordinator, GivenUp
from nbdist.group.movers.gloo import CAN_FENCE, GlooGroup
from nbdist.group.movers.gloo_crashes import survive_crashes
from nbdist.group.movers.moving import pack, unpack
from nbdist.group.movers.ring import MeshMover
from nbdist.group.movers.vote import Vote
from nbdist.group.rules.calls import Call
from nbdist.group.transport.reductions import as_tensor, combine
from nbdist.group.transport.staging import Staging

_REDUCIBLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
}
# Between two ranks, one swap moves as many bytes as Gloo's ring, which takes several rounds. Above
# this size the ring wins, by adding while it transfers. So it does on a network, where a swap's
# two directions take turns.
_LARGEST_SWAP = 2 << 20
_SLICE = timedelta(seconds=SLICE)
_CENSUS_SECONDS = 2  # How often a transfer asks the system for its connections.
_EXPLANATION_SECONDS = 3


class GlooMover:
    def __init__(
        self, coordinator: Coordinator, call: Call, group: GlooGroup, staging: Staging
    ) -> None:
        self._coordinator = coordinator
        self._call = call
        self._group = group
        self._staging = staging
        if CAN_FENCE and group.crosses_a_network:
            survive_crashes()

    def can_reduce(self, dtype: torch.dtype) -> bool:
        return dtype in _REDUCIBLE and (CAN_FENCE or dtype is not torch.bfloat16)

    def all_reduce(self, data: memoryview, dtype: torch.dtype, reduction: str) -> None:
        is_local_pair = self._group.size == 2 and not self._group.crosses_a_network
        if is_local_pair and reduction == "SUM" and len(data) <= _LARGEST_SWAP:
            self._sum_by_swapping(data, dtype)
            return
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, reduction)
        exposed = self._joined([data], fill=True)
        # Closing its connections stops Gloo's receiving at once, but not its adding.
        if exposed is data and self._group.crosses_a_network:
            exposed = pack([data], self._staging.scratch(len(data)))
        tensor = as_tensor(exposed, dtype)
        if self._transfer(lambda: self._group.native.allreduce([tensor], options)):
            _copy(exposed, data)
        else:
            self._over_the_mesh().all_reduce(data, dtype, reduction)

    def _sum_by_swapping(self, data: memoryview, dtype: torch.dtype) -> None:
        theirs = self._staging.scratch(len(data))
        sends, receives = [[data], [data]], [[theirs], [theirs]]
        sends[self._group.rank] = receives[self._group.rank] = []
        self.exchange(sends, receives)
        combine(data, [theirs], dtype, "SUM")

    def broadcast(self, data: memoryview, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        is_root = root == self._group.rank
        exposed = self._joined([data], fill=is_root)
        tensor = as_tensor(exposed, torch.uint8)
        if not self._transfer(lambda: self._group.native.broadcast([tensor], options)):
            self._over_the_mesh().broadcast(data, root)
        elif not is_root:
            _copy(exposed, data)

    def exchange(self, sends: list[list[memoryview]], receives: list[list[memoryview]]) -> None:
        sources, targets = (
            [data for pieces in side for data in pieces] for side in (sends, receives)
        )
        given, taken = ([sum(map(len, pieces)) for pieces in side] for side in (sends, receives))
        outgoing, incoming = self._joined(sources, fill=True), self._joined(targets, fill=False)
        tensors = as_tensor(incoming, torch.uint8), as_tensor(outgoing, torch.uint8)
        native, options = self._group.native, dist.AllToAllOptions()
        if not self._transfer(lambda: native.alltoall_base(*tensors, taken, given, options)):
            self._over_the_mesh().exchange(sends, receives)
        elif targets and incoming is not targets[0]:
            unpack(incoming, targets)

    def _joined(self, pieces: list[memoryview], fill: bool) -> memoryview:
        if CAN_FENCE and len(pieces) == 1:
            return pieces[0]
        joined = self._staging.scratch(sum(map(len, pieces)))
        return pack(pieces, joined) if fill else joined

    def _over_the_mesh(self) -> MeshMover:
        self._staging.forfeit()
        return MeshMover(self._coordinator, self._call, self._call.ranks)

    def _transfer(self, start: Callable[[], dist.Work]) -> bool:
        """False, on all members alike, if it must be done again."""
        group = self._group
        if group.is_broken:  # By an earlier tensor of this call.
            return False
        group.operations += 1
        work = start()
        vote = Vote(self._coordinator, self._call, f"transfer {group.operations}")
        try:
            symptom = self._wait(work, vote)
        except GivenUp:
            group.abandon(work)
            raise
        if symptom:
            group.abandon(work)  # Cut in mid-message, it never ends, and touches nothing more.
            if not group.crosses_a_network:
                self._explain(symptom)
        if group.crosses_a_network and not vote.all_say_yes(not symptom):
            group.is_broken = True
        return not group.is_broken

    def _wait(self, work: dist.Work, vote: Vote) -> str:
        """What went wrong, if anything."""
        group, next_census = self._group, time.monotonic() + _CENSUS_SECONDS
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # The slice is over, or see below.
                work.wait(_SLICE)
                return ""
            with self._coordinator.lock:
                self._coordinator.raise_if_failed(self._call)
            if group.was_disturbed or vote.has_a_no:
                return "the network changed"
            if time.monotonic() > next_census:
                next_census = time.monotonic() + _CENSUS_SECONDS
                if group.has_lost_a_connection():
                    return "it was reset"
        try:
            work.wait()
        except RuntimeError as error:
            return first_line(error) or "it closed"
        return ""

    def _explain(self, symptom: str) -> None:
        """Gloo saw a connection close. The reason, a Stop or a death, is probably on its way."""
        coordinator, deadline = self._coordinator, time.monotonic() + _EXPLANATION_SECONDS
        with coordinator.lock:
            while time.monotonic() < deadline:
                coordinator.pause(self._call)
            advice = "Check the network and run the cell again; the group mends itself."
            fault = coordinator.blame(
                coordinator.rank, f"lost a Gloo connection ({symptom})", advice
            )
            coordinator.fail(self._call, fault)
        raise GivenUp


def _copy(source: memoryview, target: memoryview) -> None:
    if source is not target:
        target[:] = source
