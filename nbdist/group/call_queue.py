"""Runs a group's collectives one at a time, in the order of their calls."""

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbdist.group.coordinator import Coordinator, GivenUp
from nbdist.group.movers import moving
from nbdist.group.movers.gloo import (
    GlooGroup,
    build_group,
    build_group_if_possible,
    crosses_a_network,
)
from nbdist.group.movers.gloo_mover import GlooMover
from nbdist.group.movers.ring import MeshMover
from nbdist.group.operations import Layout, Plan, lay_out
from nbdist.group.recorder import sample
from nbdist.group.rules.calls import Call, Stage
from nbdist.group.rules.checks import check_collective, share
from nbdist.group.rules.messages import Record, Shares, Signature
from nbdist.group.transport.reductions import check_reducible, combine
from nbdist.group.transport.staging import Staging, dtype_name, memory_of, spec_of
from nbdist.group.work import note_half_written, wait_for
from nbdist.machine import clock

# Tensors ride inside the records while no member's share, nor their total, is larger than this.
INLINE_SHARE = 64 << 10
_INLINE_TOTAL = 256 << 10
DEFAULT_GROUP = "world"
# A Gloo group costs threads and descriptors, so only this many exist besides the default group's.
_GLOO_QUEUES = 6


class _QueuedCall(NamedTuple):
    call: Call
    run: Callable[[], None] | None  # For a worker, once the calls before it are done.


class CallQueue:
    """A group has one queue for its cells, and one for the user's own threads."""

    def __init__(self, coordinator: Coordinator, name: str, members: tuple[int, ...]) -> None:
        self.name = name
        self.gloo: GlooGroup | None = None
        self._gloo_failed_at: int | None = None  # Not tried again until the network changes.
        self.jobs: deque[_QueuedCall] = deque()  # The first is running.
        self._coordinator = coordinator
        self._members = members
        self._me = members.index(coordinator.rank)

    def start(self, call: Call, plan: Plan, variables: dict[str, Any]) -> None:
        """Hold interrupts around this. A blocking call is done when it returns, or raises."""
        coordinator = self._coordinator
        staging = Staging(coordinator.buffers, [*plan.inputs, *plan.outputs])
        run = functools.partial(self._run, call, plan, staging, variables)
        here = staging.needs_callers_thread or not call.asynchronous
        if here:
            for earlier in list(self.jobs)[-1:]:
                wait_for(coordinator, earlier.call)
        with coordinator.lock:
            first = self._enqueue(_QueuedCall(call, run))
            if first and not here:
                coordinator.submit(run)
            blocked = (
                coordinator.block(call, limited=bool(plan.timeout)) if first and here else None
            )
        if first and here:
            try:
                run(on_callers_thread=True)
            finally:
                coordinator.unblock(blocked)
        elif here and not wait_for(coordinator, call):
            with coordinator.lock:
                coordinator.stop(call)

    def all_reduce_now(self, call: Call, tensor: torch.Tensor) -> bool:
        """A shortcut for the commonest call: a blocking all_reduce of one small, direct tensor.

        It is the same exchange as `start`'s, with a third less Python. False if the queue is busy.
        """
        coordinator = self._coordinator
        signature = _all_reduce_signature(tensor.dtype, tensor.shape, call.reduction)
        data = memory_of(tensor)
        call.nbytes = len(data)
        with coordinator.lock:
            if self.jobs:
                return False
            self._enqueue(_QueuedCall(call, None))
            blocked = coordinator.block(call)
            try:
                records = self._swap_records(call, signature, None, [[data]])
                total, *terms = [record.payload[0] for record in records if record.payload]
                combine(total, terms, tensor.dtype, call.reduction)
                data[:] = total
                call.fault = None
            except GivenUp:
                pass
            finally:
                self._finish(call)
                coordinator.unblock(blocked)
        return True

    def _enqueue(self, job: _QueuedCall) -> bool:
        """Needs the lock. Whether its turn has come."""
        job.call.callback = self._coordinator.callbacks.running()
        self._coordinator.open(job.call, self.name)
        self.jobs.append(job)
        if len(self.jobs) == 1:
            self._coordinator.take_turn(job.call)
        return len(self.jobs) == 1

    def _run(
        self,
        call: Call,
        plan: Plan,
        staging: Staging,
        variables: dict[str, Any],
        on_callers_thread: bool = False,
    ) -> None:
        coordinator, completed = self._coordinator, False
        try:
            if not call.fault:
                self._carry_out(call, plan, staging, variables)
                completed = True
        except GivenUp:
            pass
        except Exception as error:
            with coordinator.lock:
                coordinator.fail(call, coordinator.own_failure(error))
            if on_callers_thread:
                call.seen = True
                raise
        finally:
            with coordinator.lock:
                if completed:
                    call.fault = None  # Any came too late to matter.
                self._finish(call)

    def _finish(self, call: Call) -> None:
        self.jobs.popleft()
        if self.jobs and (run := self.jobs[0].run):
            self._coordinator.take_turn(self.jobs[0].call)
            self._coordinator.submit(run)
        self._coordinator.finish(call)

    def _carry_out(
        self, call: Call, plan: Plan, staging: Staging, variables: dict[str, Any]
    ) -> None:
        coordinator, size = self._coordinator, len(self._members)
        gives, takes = lay_out(plan, staging, size)
        sampled = call.cell is not None and coordinator.recorder.wants_samples()
        if sampled:
            call.before = sample(gives)
        gloo = self.gloo
        records = self._check(call, plan, gives, takes, gloo)
        if plan.sparse is not None:
            takes = moving.room_for_sparse(records, staging)
        payloads = [record.payload for record in records if record.payload is not None]
        if len(payloads) == size:
            moving.land(plan, payloads, takes)
        elif size == 1:
            moving.land(plan, [[part.data for part in gives[0]]], takes)
        else:
            mover = self._mover(call, records, gloo, staging)
            try:
                moving.move(plan, mover, staging, gives, takes, self._me, size)
            except GivenUp:
                if plan.kind != "broadcast" or plan.root != self._me:
                    note_half_written(call, plan.outputs, variables)
                raise
        moving.finish(plan, staging, takes, size)
        if sampled:
            call.after = sample(takes)
        staging.write_back()

    def _check(
        self, call: Call, plan: Plan, gives: Layout, takes: Layout, gloo: GlooGroup | None
    ) -> list[Record]:
        coordinator, members = self._coordinator, self._members
        sparse = None if plan.sparse is None else spec_of(plan.sparse)
        signature = Signature(
            plan.kind, plan.root, plan.reduction, _shares(gives), _shares(takes), sparse
        )
        sizes = [sum([len(part.data) for part in parts]) for parts in gives]
        call.nbytes = sum(sizes) or sum([len(part.data) for parts in takes for part in parts])
        total = sum(sizes) * len(members) // len(sizes)
        payloads = None
        if max(sizes) <= INLINE_SHARE and total <= _INLINE_TOTAL:
            payloads = [[part.data for part in parts] for parts in gives]
        if plan.timeout:
            call.deadline = time.monotonic() + plan.timeout
        with coordinator.lock:
            return self._swap_records(call, signature, self._gloo_state(gloo), payloads)

    def _gloo_state(self, gloo: GlooGroup | None) -> str | None:
        """Needs the lock. None, from any member, sends the call over the mesh."""
        coordinator = self._coordinator
        if not coordinator.use_gloo or not coordinator.mesh.are_direct(self._members):
            return None
        if self._gloo_failed_at == coordinator.mesh.disturbances:
            return None
        if gloo:
            return gloo.state
        if self.name != DEFAULT_GROUP:
            coordinator.gloo_queues -= [
                queue for queue in coordinator.gloo_queues if not (queue.gloo or queue.jobs)
            ]
            if self not in coordinator.gloo_queues and len(coordinator.gloo_queues) >= _GLOO_QUEUES:
                return None
            coordinator.gloo_queues.add(self)
        return ""

    def _swap_records(
        self, call: Call, signature: Signature, gloo: str | None, payloads: Any
    ) -> list[Record]:
        """Needs the lock. Returns only if all members have come, and agree."""
        coordinator, members = self._coordinator, self._members
        if call.fault:
            raise GivenUp
        announced = {
            rank: Record(
                call.key,
                signature,
                call.where,
                gloo,
                payloads and share(payloads, at),
                call.callback,
            )
            for at, rank in enumerate(members)
        }
        own = announced[coordinator.rank]
        if own.payload:  # The result may overwrite the tensors that these are views of.
            own.payload = list(map(bytearray, own.payload))
        coordinator.announce(call, announced)
        while not call.is_matched():
            coordinator.pause(call)
        call.stage, call.matched = Stage.MOVING, clock.now()
        records = [call.records[rank] for rank in members]
        if fault := check_collective(members, records, coordinator.hosts):
            call.fault = fault  # Every member finds the same, so nobody needs telling.
            raise GivenUp
        return records

    def _mover(
        self, call: Call, records: list[Record], gloo: GlooGroup | None, staging: Staging
    ) -> moving.Mover:
        with self._coordinator.lock:
            self._coordinator.raise_if_failed(call)
        states = {record.gloo for record in records}
        if None in states:
            return MeshMover(self._coordinator, call, self._members)
        if gloo is None or len(states) > 1 or "" in states:
            self.gloo = None
            gloo = self.gloo = self._build_gloo(call)
        if gloo is None:
            return MeshMover(self._coordinator, call, self._members)
        return GlooMover(self._coordinator, call, gloo, staging)

    def _build_gloo(self, call: Call) -> GlooGroup | None:
        coordinator = self._coordinator
        with coordinator.lock:
            before, may_be_cut = coordinator.mesh.disturbances, crosses_a_network(coordinator, call)
        gloo = (build_group_if_possible if may_be_cut else build_group)(coordinator, call)
        self._gloo_failed_at = None if gloo else before
        return gloo


def _shares(layout: Layout) -> Shares:
    return tuple([tuple([part.spec for part in parts]) for parts in layout])


def fits_inline(nbytes: int, size: int) -> bool:
    return nbytes <= INLINE_SHARE and nbytes * size <= _INLINE_TOTAL


@functools.lru_cache(maxsize=256)
def _all_reduce_signature(dtype: torch.dtype, shape: torch.Size, reduction: str) -> Signature:
    check_reducible(reduction, dtype)
    shares = (((dtype_name(dtype), tuple(shape)),),)
    return Signature("all_reduce", None, reduction, shares, shares)
