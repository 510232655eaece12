"""Presents any tensor as contiguous host memory.

A contiguous CPU tensor is used in place. Any other (CUDA, MPS, strided) goes through a reused
buffer, so no transport ever sees a device pointer or a stride.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from nbdist.group.rules.messages import Spec
from nbdist.group.transport.reductions import as_tensor

_KEPT_BYTES = 512 << 20
_KEPT_BUFFERS = 16
_LARGEST_PINNED = 32 << 20  # DDP's buckets fit.
_PINNED_OF_EACH_SIZE = 4
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Part(NamedTuple):
    """A tensor, or a rank's share of one, in host memory."""

    data: memoryview
    dtype: torch.dtype
    spec: Spec


class _Window(ctypes.c_char * (1 << 46)):  # type: ignore[misc]
    """Memory from some address on. One type for all sizes, because making a type is slow."""

    owner: torch.Tensor


def memory_of(tensor: torch.Tensor) -> memoryview:
    # Not `.numpy()`: it lacks some dtypes, and stops FSDP from ever resizing the storage again.
    nbytes, address = tensor.nbytes, tensor.data_ptr()
    if not nbytes:
        return memoryview(bytearray())
    if not address:
        raise RuntimeError("The tensor's storage has been freed.")
    window = _Window.from_address(address)
    window.owner = tensor
    return memoryview(window).cast("B")[:nbytes]


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(tensor: torch.Tensor) -> Spec:
    return dtype_name(tensor.dtype), tuple(tensor.shape)


def is_direct(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, in order, on the host."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


# torch rounds a pinned block up to a power of two, and keeps it until the process ends. So only a
# limit on how many of each size are ever in use at once bounds them: here, to 256 MiB in all.
_pinning_tickets = [[None] * _PINNED_OF_EACH_SIZE for _ in range(_LARGEST_PINNED.bit_length())]


def _pinned_buffer(nbytes: int) -> torch.Tensor | None:
    """None beyond the limit. Ordinary memory then does the same, with slower copies."""
    try:
        tickets = _pinning_tickets[max(nbytes - 1, 0).bit_length()]
        ticket = tickets.pop()
    except IndexError:
        return None
    buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    weakref.finalize(buffer, tickets.append, ticket)
    return buffer


class HostBuffers:
    """Buffers kept for reuse: fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> torch.Tensor:
        with self._lock:
            for index, buffer in enumerate(self._free):
                if nbytes <= buffer.nbytes <= 2 * nbytes:
                    return self._free.pop(index)
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def give_back(self, buffers: list[torch.Tensor]) -> None:
        with self._lock:
            self._free = [*self._free, *buffers][-_KEPT_BUFFERS:]
            while sum(buffer.nbytes for buffer in self._free) > _KEPT_BYTES:
                del self._free[0]


class Staging:
    """One call's host memory. Make it on the calling thread; use it on any."""

    def __init__(self, buffers: HostBuffers, tensors: Iterable[torch.Tensor]) -> None:
        self._buffers = buffers
        self._borrowed: list[torch.Tensor] = []
        self._to_write: list[tuple[torch.Tensor, Part]] = []
        # Copies must follow what the caller has queued so far, and nothing that it queues later.
        self._ready: dict[torch.device, torch.cuda.Event] = {}
        self._callers_streams: dict[torch.device, torch.cuda.Stream] = {}
        self.needs_callers_thread = False
        for tensor in tensors:
            if tensor.is_cpu:
                continue
            if not tensor.is_cuda:
                self.needs_callers_thread = True  # MPS is not safe to use from two threads.
            elif tensor.device not in self._ready:
                stream = torch.cuda.current_stream(tensor.device)
                self._callers_streams[tensor.device] = stream
                self._ready[tensor.device] = stream.record_event()

    def scratch(self, nbytes: int, pinned: bool = False) -> memoryview:
        buffer = _pinned_buffer(nbytes) if pinned else None
        if buffer is None:
            buffer = self._buffers.take(nbytes)
            self._borrowed.append(buffer)
        return memory_of(buffer)[:nbytes]

    def part(self, tensor: torch.Tensor, read: bool, write: bool, private: bool = False) -> Part:
        """With `private`, a copy even where the tensor's own memory would do."""
        if not private and is_direct(tensor):
            return Part(memory_of(tensor), tensor.dtype, spec_of(tensor))
        nbytes = tensor.numel() * tensor.element_size()
        part = Part(self.scratch(nbytes, pinned=tensor.is_cuda), tensor.dtype, spec_of(tensor))
        if read:
            with self._copying(tensor):
                _shaped(part).copy_(tensor, non_blocking=tensor.is_cuda)
        if write:
            self._to_write.append((tensor, part))
        return part

    def write_back(self) -> None:
        """Deliver the results. They are complete, for every stream, when this returns."""
        for tensor, part in self._to_write:
            with self._copying(tensor):
                tensor.data.copy_(_shaped(part), non_blocking=tensor.is_cuda)
        # Only after success: a transfer that was cut short may still write to its buffers.
        if self._borrowed:
            self._buffers.give_back(self._borrowed)
        self._borrowed, self._to_write = [], []

    def forfeit(self) -> None:
        """Reuse none of the buffers so far: an abandoned transfer may still write to them."""
        self._borrowed = []

    def write_sparse(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """This gives `tensor` new memory, which must belong to the stream that will use it."""
        stream = self._callers_streams.get(tensor.device)
        with torch.no_grad(), _finishing_on(stream) if stream else contextlib.nullcontext():
            tensor.copy_(value)

    @contextlib.contextmanager
    def _copying(self, tensor: torch.Tensor) -> Iterator[None]:
        with torch.inference_mode():
            if not tensor.is_cuda:
                yield
                return
            stream = _copy_stream(tensor.device)
            stream.wait_event(self._ready[tensor.device])
            with _finishing_on(stream):
                yield


@contextlib.contextmanager
def _finishing_on(stream: torch.cuda.Stream) -> Iterator[None]:
    # A new thread is on card 0, and `torch.cuda.stream` alone would open it by switching back.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
        stream.synchronize()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _shaped(part: Part) -> torch.Tensor:
    return as_tensor(part.data, part.dtype).view(part.spec[1])
