"""Sends and receives. They travel on the mesh, and never queue behind collectives.

The sender offers a tensor's shape and dtype, with its data if that is small. The receiver matches
offers in order, by group, source and tag, and accepts or refuses. As with Gloo, a send completes
only once its recv has been called.

An offer from another cell may have been withdrawn by a message that is still on its way. So before
the receiver matches one, it waits for an echo from the sender, which arrives behind that message.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, cast

import torch

from nbdist.group.call_queue import INLINE_SHARE
from nbdist.group.coordinator import Coordinator, GivenUp
from nbdist.group.movers.ring import MeshMover
from nbdist.group.recorder import sample
from nbdist.group.rules.calls import Call, Stage
from nbdist.group.rules.checks import check_send
from nbdist.group.rules.messages import NO_CELL, Accept, Echo, Failed, Key, Message, SendOffer
from nbdist.group.transport.staging import Part, Staging, is_direct
from nbdist.group.work import Work, note_half_written
from nbdist.machine import clock

_QUEUE = "rank "  # A key's queue is this and the rank that made the key.

# Transfers take turns by partner, kind and whether they stream. Both ends see the same order.
_Route = tuple[int | None, str, bool]


@dataclass(eq=False)
class _SendOrRecv:
    """A send or a recv on this rank."""

    call: Call
    group: str
    tag: int
    tensor: torch.Tensor
    staging: Staging
    part: Part
    variables: dict[str, Any]
    sampled: bool

    def wants(self, source: int, offer: SendOffer) -> bool:
        return (
            self.call.kind == "recv"
            and (offer.group, offer.tag) == (self.group, self.tag)
            and source in self.call.ranks
        )


class PointToPoint:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._numbers = itertools.count()
        self._unmatched: dict[Key, _SendOrRecv] = {}
        self._offers: dict[Key, tuple[int, SendOffer]] = {}  # Those that no recv has matched yet.
        # By sender. Its offers wait, to keep their order.
        self._awaited_echoes = coordinator.watch.awaited_echoes
        # Matched, and waiting for their worker.
        self._queues: dict[_Route, dict[Key, _SendOrRecv]] = {}
        coordinator.deliver = self._receive
        coordinator.matcher.on_failed = self._on_failed

    def start(
        self,
        kind: str,
        tensor: torch.Tensor,
        partners: tuple[int, ...],
        tag: int,
        group: str,
        members: tuple[int, ...],
    ) -> Work:
        """Hold interrupts around this."""
        coordinator, matcher = self._coordinator, self._coordinator.matcher
        call, variables = coordinator.new_call(kind, partners)
        staging = Staging(coordinator.buffers, [tensor])
        part = staging.part(tensor, read=kind == "send", write=kind == "recv")
        sampled = call.cell is not None and coordinator.recorder.wants_samples()
        end = _SendOrRecv(call, group, tag, tensor, staging, part, variables, sampled)
        call.key = (f"{_QUEUE}{coordinator.rank}", NO_CELL, next(self._numbers))
        call.is_collective, call.asynchronous, call.stage = False, True, Stage.WAITING
        call.nbytes, call.result = len(part.data), [tensor]
        with coordinator.lock:
            coordinator.mesh.drain()  # An offer may have been withdrawn.
            matcher.calls[call.key] = call
            self._unmatched[call.key] = end
            ended = call.cell.ended if call.cell else matcher.stopped_cells.get(call.started_by)
            if ended:
                matcher.fail(call, ended)
            elif kind == "send":
                self._offer(end)
            elif found := next((at for at in self._offers.values() if end.wants(*at)), None):
                self._consider(*found)
            if call.stage is Stage.WAITING and all(rank in matcher.dead for rank in partners):
                matcher.fail(call, matcher.dead[partners[0]])
        last_step = staging.write_back if staging.needs_callers_thread else None
        return Work(coordinator, call, members, last_step)

    def forget(self, rank: int) -> None:
        """The rank has died. Needs the lock, as do the private methods but the worker's."""
        coordinator = self._coordinator
        fault = coordinator.blame(rank, "was out of reach, and was taken for gone")
        for key in [key for key, (source, _) in self._offers.items() if source == rank]:
            del self._offers[key]
            coordinator.send(rank, Failed(key, fault))  # It may be alive after all, and waiting.
        self._on_echo(rank)

    def _offer(self, end: _SendOrRecv) -> None:
        call, (data, _, spec) = end.call, end.part
        call.partner = call.ranks[0]
        if end.sampled:
            call.before = sample([[end.part]])
        payload = cast(bytearray, data) if len(data) <= INLINE_SHARE else None
        offer = SendOffer(call.key, end.group, end.tag, _cell_id(call), spec, call.where, payload)
        self._coordinator.send(call.partner, offer)

    def _receive(self, rank: int, message: Message) -> None:
        if type(message) is SendOffer:
            self._offers[message.key] = (rank, message)
            self._consider(rank, message)
        elif type(message) is Echo and not message.is_answer:
            self._coordinator.send(rank, Echo(is_answer=True))
        elif type(message) is Echo:
            self._on_echo(rank)
        elif type(message) is Accept:
            if end := self._unmatched.pop(message.key, None):
                self._proceed(end, stream=message.wants_data)
        elif type(message) is Failed and message.key[0].startswith(_QUEUE):
            self._offers.pop(message.key, None)
            if call := self._coordinator.matcher.calls.get(message.key):
                self._coordinator.fail(call, message.fault, tell=False)
        else:
            self._coordinator.matcher.receive(rank, message)

    def _on_echo(self, rank: int) -> None:
        self._awaited_echoes.discard(rank)
        for source, offer in list(self._offers.values()):
            self._consider(source, offer, has_echoed=source == rank)

    def _consider(self, source: int, offer: SendOffer, has_echoed: bool = False) -> None:
        end = next((end for end in self._unmatched.values() if end.wants(source, offer)), None)
        if end is None or source in self._awaited_echoes:
            return
        if has_echoed or offer.cell == _cell_id(end.call):
            del self._offers[offer.key]
            self._match(end, source, offer)
        else:
            self._awaited_echoes.add(source)
            self._coordinator.send(source, Echo())

    def _match(self, end: _SendOrRecv, source: int, offer: SendOffer) -> None:
        coordinator, call = self._coordinator, end.call
        del self._unmatched[call.key], coordinator.matcher.calls[call.key]
        call.key, call.partner, call.ranks = offer.key, source, (source,)
        coordinator.matcher.calls[call.key] = call
        if fault := check_send(
            source, offer, coordinator.rank, end.part.spec, call.where, coordinator.hosts
        ):
            coordinator.fail(call, fault)
            coordinator.finish(call)
            return
        # A send from another cell, or a thread, may yet be withdrawn. Only its sender can tell.
        stream = offer.payload is None or not call.cell or offer.cell != _cell_id(call)
        if offer.payload is not None and not stream:
            end.part.data[:] = offer.payload
        coordinator.send(source, Accept(offer.key, stream))
        self._proceed(end, stream)

    def _proceed(self, end: _SendOrRecv, stream: bool) -> None:
        call = end.call
        call.stage, call.matched = Stage.MOVING, clock.now()
        if not stream and is_direct(end.tensor):
            self._complete(end)
            return
        route = (call.partner, call.kind, stream)
        if route not in self._queues:
            self._coordinator.submit(functools.partial(self._work_through, route))
        self._queues.setdefault(route, {})[call.key] = end

    def _work_through(self, route: _Route) -> None:
        while end := self._next_on(route):
            self._transfer(end, stream=route[2])

    def _next_on(self, route: _Route) -> _SendOrRecv | None:
        with self._coordinator.lock:
            if queue := self._queues[route]:
                return queue.pop(next(iter(queue)))
            del self._queues[route]
            return None

    def _transfer(self, end: _SendOrRecv, stream: bool) -> None:
        coordinator, call = self._coordinator, end.call
        try:
            if stream:
                theirs, nothing = [[], [end.part.data]], cast(list[list[memoryview]], [[], []])
                sides = (theirs, nothing) if call.kind == "send" else (nothing, theirs)
                MeshMover(coordinator, call, [coordinator.rank, *call.ranks]).exchange(*sides)
            if not end.staging.needs_callers_thread:
                end.staging.write_back()
        except Exception as error:
            if isinstance(error, GivenUp) and call.kind == "recv":
                note_half_written(call, [end.tensor], end.variables)
            with coordinator.lock:
                coordinator.fail(call, coordinator.own_failure(error))
                coordinator.finish(call)
        else:
            with coordinator.lock:
                self._complete(end)

    def _complete(self, end: _SendOrRecv) -> None:
        call = end.call
        call.fault = None  # Any came too late to matter.
        if end.sampled and call.kind == "recv":
            call.after = sample([[end.part]])
        self._coordinator.finish(call)

    def _on_failed(self, call: Call) -> None:
        if any(ends.pop(call.key, None) for ends in [self._unmatched, *self._queues.values()]):
            self._coordinator.finish(call)  # Any other call has a thread that will notice.
        self._coordinator.notify()


def _cell_id(call: Call) -> int:
    return call.cell.cell.id if call.cell else NO_CELL
