"""A DDP hook that sends gradients at four bits. What rounding loses is added to the next step's.

Every rank unpacks the same bytes in the same order, so all get the same gradient. An overflow
stays an overflow, so a GradScaler skips the step on all ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from nbdist.group.four_bits import pack, unpack


class Leftovers:
    """The hook's state. It belongs to one reducer, and a fault brings a fresh one of each."""

    def __init__(self, group: dist.ProcessGroup, is_on: Callable[[], bool]) -> None:
        self.group, self.is_on = group, is_on
        self._by_place: dict[tuple[int, str], tuple[tuple[int, ...], Tensor]] = {}
        self._finite: list[Tensor] = []  # Of each bucket of this step. They stay on the device.
        self._last_step_was_finite: Tensor | None = None

    def begin_step(self) -> None:
        """What is left of a step that overflowed must not leak into the next."""
        flags, self._finite = self._finite, []
        self._last_step_was_finite = (
            torch.stack([flag.to(flags[0].device) for flag in flags]).all() if flags else None
        )

    def note(self, gradient: Tensor) -> None:
        self._finite.append(gradient.isfinite().all())

    def pack(self, bucket: Any, stage: str, values: Tensor, shares: int = 1) -> Tensor:
        """A row of bytes for each equal share of `values`, which this may change."""
        layout = tuple(map(id, bucket.parameters()))  # DDP reorders its buckets after one step.
        known_layout, leftover = self._by_place.get((bucket.index(), stage), ((), None))
        if leftover is not None and known_layout == layout:
            was_finite = self._last_step_was_finite
            if was_finite is not None:
                values += leftover.masked_fill_(~was_finite.to(leftover.device), 0)
        rows = values.view(shares, -1)
        packed = [pack(row) for row in rows]
        for row, data in zip(rows, packed, strict=True):
            row.sub_(unpack(data, len(row)))
        self._by_place[bucket.index(), stage] = layout, values.nan_to_num_(0, 0, 0)
        return torch.stack(packed)


def four_bit_hook(state: Leftovers, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradient, group = bucket.buffer(), state.group
    size = group.size()
    if bucket.index() == 0:
        state.begin_step()
    if size == 1 or gradient.is_sparse or not state.is_on():
        return allreduce_hook(group, bucket)
    values = gradient.to(torch.float32, copy=True).mul_(1 / size)
    if size > 2:  # Each rank sums one share, so the bytes do not grow with the ranks.
        values = torch.nn.functional.pad(values, (0, -len(values) % size))
        outgoing = state.pack(bucket, "shares", values, size)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        values = _sum(incoming, len(values) // size)
    (own,) = state.pack(bucket, "whole", values)
    count, everyone = len(values), own.new_empty(size, len(own))

    def finish(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.value()  # Raises if the exchange failed.
        if size > 2:
            gradient.copy_(torch.cat([unpack(row, count) for row in everyone])[: len(gradient)])
        else:
            gradient.copy_(_sum(everyone, count))
        state.note(gradient)
        return gradient

    work = dist.all_gather(list(everyone), own, group, async_op=True)
    return work.get_future().then(finish)


def _sum(rows: Tensor, count: int) -> Tensor:
    total = unpack(rows[0], count)
    for row in rows[1:]:
        total += unpack(row, count)
    return total
