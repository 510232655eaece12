"""Moves large, checked, contiguous host memory with Gloo.

Gloo groups are disposable. Each record says what state its rank's group is in; unless all agree,
the members build a new one before moving anything. They meet over the mesh for that, so neither
building nor rebuilding needs the notebook.
"""

import contextlib
import ctypes
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.coordinator import SLICE, Coordinator, GivenUp
from nbdist.group.movers.moving import pack, unpack
from nbdist.group.rules.calls import Call
from nbdist.group.rules.messages import StoreValue
from nbdist.group.transport.reductions import as_tensor
from nbdist.group.transport.staging import Staging
from nbdist.machine.torch_versions import TorchChanged

# Only Linux's transport can be made to let go of an operation's memory. Elsewhere Gloo gets a copy,
# which is abandoned with the group.
_CAN_FENCE = sys.platform == "linux"
_FOREVER = timedelta(days=7)  # The waiting is ours: a slow rank is never timed out.
_CONNECT_SECONDS = 8
_REDUCIBLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
}

# Groups that are stuck in an operation. Their destructors would block.
_stuck: list[tuple["GlooGroup", dist.Work]] = []


def gloo_problem() -> str:
    """Why Gloo cannot run in this process, or "" if it can."""
    if not dist.is_available() or not dist.is_gloo_available():
        return f"torch {torch.__version__} was built without Gloo"
    try:
        torch_internals.gloo_device("127.0.0.1")
    except (RuntimeError, TorchChanged) as error:
        return f"Gloo does not start in torch {torch.__version__} here ({_first_line(error)})"
    return ""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class _MeshStore(dist.Store):
    """The little of a store that Gloo's rendezvous uses, among one call's ranks."""

    def __init__(self, coordinator: Coordinator, call: Call) -> None:
        super().__init__()
        self._coordinator = coordinator
        self.call = call

    def set(self, key: str, value: Any) -> None:
        message = StoreValue(self.call.key, key, bytes(value))
        with self._coordinator.lock:
            self._coordinator.deliver(self._coordinator.rank, message)
            for rank in self.call.ranks:
                self._coordinator.send(rank, message)

    def get(self, key: str) -> bytes:
        with self._coordinator.lock:
            while key not in (self.call.entries or {}):
                self._coordinator.pause(self.call)
            return (self.call.entries or {})[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooGroup:
    """A native group, with what tells whether all members have used it equally."""

    def __init__(self, coordinator: Coordinator, call: Call) -> None:
        self._name = "{}/{}/{}".format(*call.key)
        self._store = _MeshStore(coordinator, call)  # Gloo holds only its C++ half.
        self.rank, self.size = call.ranks.index(coordinator.rank), len(call.ranks)
        self.operations = 0
        self.is_broken = False
        self.native = torch_internals.gloo_group(
            self._store, self.rank, self.size, coordinator.address, _FOREVER
        )
        del self._store.call  # It holds the user's tensors.

    @property
    def state(self) -> str:
        return "" if self.is_broken else f"{self._name}+{self.operations}"

    def abandon(self, work: dist.Work) -> None:
        """Stop using the group, although `work` may be unfinished."""
        self.is_broken = True
        if _CAN_FENCE:
            # A receive that times out closes all connections, which fails whatever is running.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    unsent = torch.empty(1, device="cpu")
                    self.native.recv([unsent], peer, 0).wait(timedelta(milliseconds=1))
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=1))
        if not work.is_completed():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Outlive the interpreter's exit.
            _stuck.append((self, work))


def _free_unstuck() -> None:
    for entry in [entry for entry in _stuck if entry[1].is_completed()]:
        with contextlib.suppress(ValueError):  # Another thread was quicker.
            _stuck.remove(entry)
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(entry[0]))


def build_group(coordinator: Coordinator, call: Call) -> GlooGroup:
    """All of the call's ranks call this. It runs on a thread, since Gloo may block for ever."""
    _free_unstuck()
    outcome: list[GlooGroup | str] = []

    def build() -> None:
        try:
            outcome.append(GlooGroup(coordinator, call))
        except Exception as error:
            outcome.append(_first_line(error))
        with coordinator.lock:
            coordinator.notify()

    coordinator.submit(build)
    deadline = time.monotonic() + _CONNECT_SECONDS
    with coordinator.lock:
        while not outcome and time.monotonic() < deadline:
            coordinator.pause(call)
        result = outcome[0] if outcome else f"no connection within {_CONNECT_SECONDS} s"
        if isinstance(result, GlooGroup):
            return result
        advice = "Let Python through each machine's firewall, or use %dist_init --backend zmq."
        fault = coordinator.blame(
            coordinator.rank, f"could not form a Gloo group ({result})", advice
        )
        coordinator.fail(call, fault)
        raise GivenUp


class GlooMover:
    def __init__(
        self, coordinator: Coordinator, call: Call, group: GlooGroup, staging: Staging
    ) -> None:
        self._coordinator = coordinator
        self._call = call
        self._group = group
        self._staging = staging

    def can_reduce(self, dtype: torch.dtype) -> bool:
        return dtype in _REDUCIBLE and (_CAN_FENCE or dtype is not torch.bfloat16)

    def all_reduce(self, data: memoryview, dtype: torch.dtype, reduction: str) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, reduction)
        self._in_place(data, dtype, lambda tensor: self._group.native.allreduce([tensor], options))

    def broadcast(self, data: memoryview, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._in_place(
            data, torch.uint8, lambda tensor: self._group.native.broadcast([tensor], options)
        )

    def exchange(self, sends: list[list[memoryview]], receives: list[list[memoryview]]) -> None:
        sources, targets = (
            [data for pieces in side for data in pieces] for side in (sends, receives)
        )
        given, taken = ([sum(map(len, pieces)) for pieces in side] for side in (sends, receives))
        outgoing, incoming = self._joined(sources, fill=True), self._joined(targets, fill=False)
        self._wait(
            self._group.native.alltoall_base(
                as_tensor(incoming, torch.uint8),
                as_tensor(outgoing, torch.uint8),
                taken,
                given,
                dist.AllToAllOptions(),
            )
        )
        if targets and incoming is not targets[0]:
            unpack(incoming, targets)

    def _joined(self, pieces: list[memoryview], fill: bool) -> memoryview:
        if _CAN_FENCE and len(pieces) == 1:
            return pieces[0]
        joined = self._staging.scratch(sum(map(len, pieces)))
        return pack(pieces, joined) if fill else joined

    def _in_place(
        self, data: memoryview, dtype: torch.dtype, start: Callable[[torch.Tensor], dist.Work]
    ) -> None:
        exposed = self._joined([data], fill=True)
        self._wait(start(as_tensor(exposed, dtype)))
        if exposed is not data:
            data[:] = exposed

    def _wait(self, work: dist.Work) -> None:
        self._group.operations += 1
        try:
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):  # The slice is over, or see below.
                    work.wait(timedelta(seconds=SLICE))
                    return
                with self._coordinator.lock:
                    self._coordinator.raise_if_failed(self._call)
            work.wait()
        except GivenUp:
            self._group.abandon(work)
            raise
        except RuntimeError as error:
            self._group.abandon(work)
            self._explain(_first_line(error))

    def _explain(self, symptom: str) -> None:
        """Gloo saw a connection close. The reason, a Stop or a death, is probably on its way."""
        coordinator, deadline = self._coordinator, time.monotonic() + 2
        with coordinator.lock:
            while time.monotonic() < deadline:
                coordinator.pause(self._call)
            advice = "Check the network and run the cell again; the group mends itself."
            fault = coordinator.blame(
                coordinator.rank, f"lost a Gloo connection ({symptom})", advice
            )
            coordinator.fail(self._call, fault)
        raise GivenUp
