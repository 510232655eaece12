"""The handle that torch.distributed returns for a call."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import torch_autograd, torch_internals
from nbdist.group.coordinator import SLICE, Coordinator
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.rules.calls import Call, Stage
from nbdist.group.rules.phrases import name_tensors
from nbdist.group.transport.staging import is_direct, spec_of


def wait_for(coordinator: Coordinator, call: Call, seconds: float | None = None) -> bool:
    """Whether the call ended before the time did, or an interrupt came. Hold interrupts first."""
    deadline = None if seconds is None else time.monotonic() + seconds
    done = threading.Event()
    with coordinator.lock:
        if call.stage is Stage.DONE:
            return True
        call.on_done += (done.set,)
        blocked = coordinator.block(call, limited=seconds is not None)
    while not done.is_set() and not held_interrupts.pending():
        left = SLICE if deadline is None else min(SLICE, deadline - time.monotonic())
        if left <= 0:
            break
        if call.is_collective or call.stage is Stage.MOVING:
            done.wait(left)  # A worker is reading the mesh for it.
            continue
        with coordinator.lock:
            if call.stage is Stage.WAITING:
                coordinator.sleep(left)
    with coordinator.lock:
        coordinator.unblock(blocked)
    return done.is_set()


def note_half_written(
    call: Call, tensors: Iterable[torch.Tensor], variables: dict[str, Any]
) -> None:
    """A staged tensor is written only on success, so only the others are at risk."""
    if not call.cell:
        return
    names = {id(value): name for name, value in variables.copy().items() if name[:1] != "_"}
    for tensor in filter(is_direct, tensors):
        what = name_tensors([spec_of(tensor)])
        name = names.get(id(tensor), "a tensor")
        call.cell.half_written.append(f"{name} ({what}, in {call.kind} at {call.where})")


@torch_internals.hidden_from_dynamo
class Work(dist.Work):
    def __init__(
        self,
        coordinator: Coordinator,
        call: Call,
        members: tuple[int, ...],
        on_collect: Callable[[], None] | None = None,
    ) -> None:
        """`on_collect` is a last step that must run on the thread that collects the result."""
        super().__init__()
        self._coordinator = coordinator
        self._call = call
        self._members = members
        self._on_collect = on_collect
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        coordinator, call = self._coordinator, self._call
        if call.stage is not Stage.DONE:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            with held_interrupts:
                done = wait_for(coordinator, call, seconds if seconds and seconds > 0 else None)
                if held_interrupts.pending() and not call.is_collective:
                    with coordinator.lock:  # Or an interrupted recv would swallow the next message.
                        coordinator.stop(call)
                        call.seen = True
            if not done:
                raise RuntimeError(
                    f"Operation timed out! {call.kind} at {call.where} is still pending, "
                    "and can be waited for again."
                )
        self.result()
        return True

    def result(self) -> list[torch.Tensor]:
        if self._call.stage is not Stage.DONE:
            raise RuntimeError("Work needs to be completed before calling result().")
        if error := self.exception():
            try:
                raise error
            finally:
                del error  # This frame is in its traceback.
        self._collect()
        return list(self._call.result)

    def _collect(self) -> None:
        step, self._on_collect = self._on_collect, None
        if step and not self._call.fault:
            step()

    def is_completed(self) -> bool:
        if self._call.stage is not Stage.DONE:
            return False
        self._collect()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        if self._call.stage is not Stage.DONE or not self._call.fault:
            return None
        self._call.seen = True
        return self._call.error()

    def _source_rank(self) -> int:
        if self._call.kind != "recv" or self._call.partner is None:
            raise RuntimeError("Only a finished recv has a source rank.")
        return self._members.index(self._call.partner)

    source_rank = _source_rank

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        if self._future is not None:
            return self._future
        coordinator, call = self._coordinator, self._call
        # A finished future runs each callback as it is added, so in one order on all ranks.
        if self._on_collect or (call.is_collective and torch_autograd.another_hook_is_asking()):
            self.wait()
        # With `devices`, whoever waits for a callback also waits for the kernels that it queued.
        cards: list[Any] = list({tensor.device for tensor in call.result or () if tensor.is_cuda})
        inner: torch.futures.Future[None] = torch.futures.Future(devices=cards)
        # Only an exception from a callback fails a future in a way that C++ (DDP) can see.
        self._future = inner.then(functools.partial(_result_of, call))
        if call.is_collective:
            coordinator.callbacks.follow(self._future, call)
        card = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        settle = functools.partial(_settle, inner, card)
        with held_interrupts:
            with coordinator.lock:
                done = call.stage is Stage.DONE
                if not done:
                    call.on_done += (lambda: coordinator.run_callbacks(call, settle),)
            if done:
                settle()
        if call.is_collective and torch_autograd.ddp_is_asking():
            # DDP will wait in C++. Waiting here first lets deadlocks and interrupts be noticed.
            torch_autograd.after_backward(self.wait)
        return self._future


def _settle(future: "torch.futures.Future[None]", card: int | None) -> None:
    """Run the callbacks with their caller's card current, whichever thread this is."""
    with contextlib.nullcontext() if card is None else torch.cuda.device(card):
        future.set_result(None)


def _result_of(call: Call, _: object) -> list[torch.Tensor]:
    if call.fault:
        raise call.error()
    return list(call.result)
