"""Builds the default group's Gloo connections ahead of their first use, to learn if that works."""

import platform
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import CollectiveError, NbdistError
from nbdist.group import torch_internals
from nbdist.group.coordinator import Coordinator, GivenUp
from nbdist.group.movers.gloo import GlooGroup, build_group
from nbdist.group.rules.calls import Call, Stage
from nbdist.group.rules.messages import Fault, Record, Signature
from nbdist.group.rules.phrases import rank_table
from nbdist.machine import clock
from nbdist.machine.gloo_rule import gloo_conflict, system_name

_ARRIVAL_SECONDS = 10


def form_gloo(coordinator: Coordinator, generation: str, size: int) -> GlooGroup:
    """All ranks call this together. It succeeds on all of them, or raises on all."""
    call = Call("form", tuple(range(size)), "", None, clock.now())
    call.deadline = time.monotonic() + _ARRIVAL_SECONDS
    confirmation = Call("form", call.ranks, "", None, clock.now())
    with coordinator.lock:
        coordinator.open(call, f"form {generation}")
        coordinator.open(confirmation, f"form {generation}")
    try:
        _meet(coordinator, call)
        group = build_group(coordinator, call)
        confirmation.deadline = time.monotonic() + _ARRIVAL_SECONDS
        _meet(coordinator, confirmation)
        return group
    except GivenUp:
        fault = call.fault or confirmation.fault
        assert fault
        with coordinator.lock:
            coordinator.fail(confirmation, fault)
        raise CollectiveError(f"Gloo cannot join these ranks: {fault.text}") from None
    finally:
        with coordinator.lock:
            coordinator.finish(call)
            coordinator.finish(confirmation)


def _meet(coordinator: Coordinator, call: Call) -> None:
    system = system_name(platform.system())
    record = Record(call.key, Signature(system, None, "", (), ()), str(torch.__version__), "", None)
    with coordinator.lock:
        for rank in call.ranks:
            coordinator.send(rank, record)
        call.records[coordinator.rank], call.stage = record, Stage.WAITING
        while call.missing():
            coordinator.pause(call)
        call.stage = Stage.MOVING
        rows = {rank: (at.signature.kind, f"torch {at.where}") for rank, at in call.records.items()}
        if gloo_conflict(*zip(*rows.values(), strict=True)):
            table = rank_table(rows, coordinator.hosts)
            call.fault = Fault(
                "mismatch", f"they run different systems or versions of torch.\n{table}"
            )
            raise GivenUp


def plain_gloo_factory(
    coordinator: Coordinator, generation: str, size: int
) -> torch_internals.GroupFactory:
    """Makes torch's own Gloo groups, pinned to this rank's address."""
    if size > 1:
        form_gloo(coordinator, generation, size)  # Fails in seconds where torch's way would hang.
    default: list[Any] = []  # Kept, so that restoring it after a destroy needs no other rank.

    def make(store: dist.Store, ranks: tuple[int, ...], rank: int, size: int) -> Any:
        if default and not ranks:
            return default[0]
        address = coordinator.address
        try:
            group = torch_internals.gloo_group(store, rank, size, address, timedelta(minutes=30))
        except RuntimeError as error:
            if ranks:
                raise
            raise NbdistError(f"Gloo cannot join these ranks: {error}") from None
        if not ranks:
            default.append(group)
        return group

    return make
