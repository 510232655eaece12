"""Moves large tensors over the mesh, in chunks: the zmq transport, and every large send."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch

from nbdist.group.coordinator import Coordinator
from nbdist.group.rules.calls import Call
from nbdist.group.rules.messages import Chunk
from nbdist.group.transport.reductions import combine

# Small enough to stay in cache, and for a release or a probe not to queue long behind it.
_CHUNK = 512 << 10


class _Arrival(NamedTuple):
    """What to do with the next chunk from a member."""

    target: memoryview
    fold: Callable[[memoryview, bytearray], None] | None = None  # Without one it is copied.
    forward_to: int | None = None


def _chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))


class MeshMover:
    def __init__(self, coordinator: Coordinator, call: Call, members: Sequence[int]) -> None:
        self._coordinator = coordinator
        self._call = call
        self._members = members
        self._me = members.index(coordinator.rank)
        self._right = members[(self._me + 1) % len(members)]
        self._left = members[self._me - 1]
        self._outgoing: dict[int, deque[memoryview]] = {rank: deque() for rank in members}
        self._incoming: dict[int, deque[_Arrival]] = {rank: deque() for rank in members}

    def can_reduce(self, dtype: torch.dtype) -> bool:
        return True

    def all_reduce(self, data: memoryview, dtype: torch.dtype, reduction: str) -> None:
        """A ring: each segment goes round once to be reduced, and once more to be shared."""
        size, count = len(self._members), len(data) // dtype.itemsize
        edges = [count * index // size * dtype.itemsize for index in range(size + 1)]

        def segment(index: int) -> Iterator[memoryview]:
            return _chunks(data[edges[index % size] : edges[index % size + 1]])

        def fold(target: memoryview, chunk: bytearray) -> None:
            combine(target, [chunk], dtype, reduction)

        self._outgoing[self._right].extend(segment(self._me))
        steps = 2 * (size - 1)
        for step in range(1, steps + 1):
            self._incoming[self._left].extend(
                _Arrival(
                    target, fold if step < size else None, self._right if step < steps else None
                )
                for target in segment(self._me - step)
            )
        self._run()

    def broadcast(self, data: memoryview, root: int) -> None:
        """A chain, so that the root's link carries the tensor only once."""
        if self._me == root:
            self._outgoing[self._right].extend(_chunks(data))
        else:
            onward = None if self._right == self._members[root] else self._right
            self._incoming[self._left].extend(_Arrival(to, None, onward) for to in _chunks(data))
        self._run()

    def exchange(self, sends: list[list[memoryview]], receives: list[list[memoryview]]) -> None:
        for rank, sources, targets in zip(self._members, sends, receives, strict=True):
            for data in sources:
                self._outgoing[rank].extend(_chunks(data))
            for data in targets:
                self._incoming[rank].extend(map(_Arrival, _chunks(data)))
        self._run()

    def _run(self) -> None:
        coordinator, call = self._coordinator, self._call
        while any(self._outgoing.values()) or any(self._incoming.values()):
            with coordinator.lock:
                coordinator.raise_if_failed(call)
                sent = self._send_some()
                arrived = self._take_arrived()
                if not sent and not arrived:
                    coordinator.pause(call)
            for (target, fold, forward_to), chunk in arrived:
                if fold:
                    fold(target, chunk)
                else:
                    target[:] = chunk
                if forward_to is not None:
                    self._outgoing[forward_to].append(target)

    def _send_some(self) -> bool:
        ready = [
            (rank, queue.popleft())
            for rank, queue in self._outgoing.items()
            if queue and self._coordinator.has_room(rank)
        ]
        for rank, data in ready:
            self._coordinator.send(rank, Chunk(self._call.key, cast(bytearray, data)))
        return bool(ready)

    def _take_arrived(self) -> list[tuple[_Arrival, bytearray]]:
        arrived = []
        for rank, chunks in (self._call.chunks or {}).items():
            while chunks and self._incoming[rank]:
                arrived.append((self._incoming[rank].popleft(), chunks.popleft()))
        return arrived
