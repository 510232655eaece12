"""Gloo groups, which are disposable.

Each record says what state its rank's group is in; unless all agree, the members build a new one
before moving anything. They meet over the mesh for that, so neither building nor rebuilding needs
the notebook.
"""

import contextlib
import ctypes
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from nbdist.errors import first_line
from nbdist.group import torch_internals
from nbdist.group.coordinator import SLICE, Coordinator, GivenUp
from nbdist.group.movers import gloo_crashes
from nbdist.group.movers.vote import Vote
from nbdist.group.rules.calls import Call
from nbdist.group.rules.messages import StoreValue
from nbdist.machine.addresses import LOOPBACK
from nbdist.machine.torch_versions import TorchChanged

# Only Linux's transport can be made to let go of an operation's memory. Elsewhere Gloo gets a copy,
# which is abandoned with the group.
CAN_FENCE = sys.platform == "linux"
_FOREVER = timedelta(days=7)  # The waiting is ours: a slow rank is never timed out.
_CONNECT_SECONDS = 8

# Groups that are stuck in an operation. Their destructors would block.
_stuck: list[tuple["GlooGroup", dist.Work]] = []


def gloo_problem() -> str:
    """Why Gloo cannot run in this process, or "" if it can."""
    if not dist.is_available() or not dist.is_gloo_available():
        return f"torch {torch.__version__} was built without Gloo"
    try:
        torch_internals.gloo_device("127.0.0.1")
    except (RuntimeError, TorchChanged) as error:
        return f"Gloo does not start in torch {torch.__version__} here ({first_line(error)})"
    return ""


def crosses_a_network(coordinator: Coordinator, call: Call) -> bool:
    """Needs the lock."""
    return coordinator.mesh.addresses_of(call.ranks) != {LOOPBACK}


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
        self.is_broken = self.may_have_crashed = False
        self._mesh, self._submit = coordinator.mesh, coordinator.submit
        with coordinator.lock:
            self._disturbances = self._mesh.disturbances
            self._addresses = self._mesh.addresses_of(call.ranks)
            self.crosses_a_network = crosses_a_network(coordinator, call)
        self._own_connections: set[object] = set()
        gloo_crashes.watch(self)
        self.native = torch_internals.gloo_group(
            self._store, self.rank, self.size, coordinator.address, _FOREVER
        )
        del self._store.call  # It holds the user's tensors.

    def note_connections(self) -> None:
        """Gloo's are among them. The end of another costs only one needless repeat."""
        self._own_connections = self._connections()

    def _connections(self) -> set[object]:
        """Only Linux's transport reports a broken connection. Elsewhere the system must tell."""
        if CAN_FENCE or not self.crosses_a_network:
            return set()
        return {
            (it.laddr, it.raddr)
            for it in psutil.Process().net_connections("tcp")
            if it.status == psutil.CONN_ESTABLISHED and it.raddr and it.raddr[0] in self._addresses
        }

    def has_lost_a_connection(self) -> bool:
        return not self._own_connections <= self._connections()

    @property
    def was_disturbed(self) -> bool:
        """Whatever broke or moved a connection of the mesh has probably hit Gloo's too."""
        has_changed = self.crosses_a_network and self._mesh.disturbances != self._disturbances
        return has_changed or self.may_have_crashed

    @property
    def state(self) -> str:
        return "" if self.is_broken or self.was_disturbed else f"{self._name}+{self.operations}"

    def abandon(self, work: dist.Work) -> None:
        """Stop using the group, although `work` may be unfinished."""
        self.is_broken = True
        if CAN_FENCE:
            fenced = threading.Event()
            self._submit(lambda: self._fence(fenced))  # A crashed group would block it for ever.
            while not fenced.wait(SLICE) and not self.may_have_crashed:
                pass
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=1))
        if not work.is_completed():
            gloo_crashes.keep_for_ever(self)
            _stuck.append((self, work))

    def _fence(self, done: threading.Event) -> None:
        """A receive that times out closes all connections, which fails whatever is running."""
        try:
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    unsent = torch.empty(1, device="cpu")
                    self.native.recv([unsent], peer, 0).wait(timedelta(milliseconds=1))
        finally:
            done.set()


def _free_unstuck() -> None:
    for entry in [entry for entry in _stuck if entry[1].is_completed()]:
        with contextlib.suppress(ValueError):  # Another thread was quicker.
            _stuck.remove(entry)
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(entry[0]))


def build_group(coordinator: Coordinator, call: Call) -> GlooGroup:
    """All of the call's ranks call this."""
    result = _try_to_build(coordinator, call)
    if isinstance(result, GlooGroup):
        return result
    advice = "Let Python through each machine's firewall, or use %dist_init --backend zmq."
    fault = coordinator.blame(coordinator.rank, f"could not form a Gloo group ({result})", advice)
    with coordinator.lock:
        coordinator.fail(call, fault)
    raise GivenUp


def build_group_if_possible(coordinator: Coordinator, call: Call) -> GlooGroup | None:
    """None, on all of the call's ranks, if the network kept any of them from building it."""
    result = _try_to_build(coordinator, call)
    group = result if isinstance(result, GlooGroup) else None
    return group if Vote(coordinator, call, "built").all_say_yes(group is not None) else None


def _try_to_build(coordinator: Coordinator, call: Call) -> GlooGroup | str:
    """Or the reason why not. It runs on a thread, since Gloo may block for ever."""
    _free_unstuck()
    outcome: list[GlooGroup | str] = []

    def build() -> None:
        try:
            outcome.append(GlooGroup(coordinator, call))
        except Exception as error:
            outcome.append(first_line(error))
        with coordinator.lock:
            coordinator.notify()

    coordinator.submit(build)
    deadline = time.monotonic() + _CONNECT_SECONDS
    with coordinator.lock:
        while not outcome and time.monotonic() < deadline:
            coordinator.pause(call)
    result = outcome[0] if outcome else f"no connection within {_CONNECT_SECONDS} s"
    if isinstance(result, GlooGroup):
        result.note_connections()
    return result
