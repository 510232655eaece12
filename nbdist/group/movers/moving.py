"""Carries out a checked collective, from the records' payloads or with a transport."""

from collections.abc import Sequence
from typing import Protocol

import torch

from nbdist.group.operations import Layout, Plan
from nbdist.group.rules.checks import share
from nbdist.group.rules.messages import Record
from nbdist.group.transport.reductions import Memory, as_tensor, combine, unscaled
from nbdist.group.transport.staging import Part, Staging


class Mover(Protocol):
    """A transport, for the length of one call. Ranks count within the group."""

    def can_reduce(self, dtype: torch.dtype) -> bool: ...

    def all_reduce(self, data: memoryview, dtype: torch.dtype, reduction: str) -> None: ...

    def broadcast(self, data: memoryview, root: int) -> None: ...

    def exchange(self, sends: list[list[memoryview]], receives: list[list[memoryview]]) -> None:
        """Both have an entry for each member, and an empty one for this rank."""


def pack(pieces: Sequence[memoryview], into: memoryview) -> memoryview:
    start = 0
    for piece in pieces:
        into[start : start + len(piece)] = piece
        start += len(piece)
    return into


def unpack(packed: memoryview, pieces: Sequence[memoryview]) -> None:
    start = 0
    for piece in pieces:
        piece[:] = packed[start : start + len(piece)]
        start += len(piece)


def land(plan: Plan, arrived: Sequence[Sequence[Memory]], takes: Layout) -> None:
    """Deliver what arrived from each member. A reduction overwrites the first member's."""
    if not plan.reduction or plan.sparse is not None:
        for member, pieces in enumerate(arrived):
            for piece, part in zip(pieces, share(takes, member), strict=True):
                part.data[:] = piece
        return
    for index, part in enumerate(takes[0]):
        total, *terms = [pieces[index] for pieces in arrived]
        combine(total, terms, _real(part.dtype), unscaled(plan.reduction))
        part.data[:] = total


def move(
    plan: Plan, mover: Mover, staging: Staging, gives: Layout, takes: Layout, me: int, size: int
) -> None:
    if plan.kind == "broadcast" and plan.root is not None:
        for part in takes[plan.root]:
            mover.broadcast(part.data, plan.root)
        return
    if plan.kind in ("all_reduce", "reduce") and plan.sparse is None:
        terms = share(gives, plan.root or 0)
        if len({part.dtype for part in terms}) == 1 and mover.can_reduce(_real(terms[0].dtype)):
            _all_reduce(plan, mover, staging, terms, takes[0])
            return
    sends = [[part.data for part in share(gives, member)] for member in range(size)]
    receives = [[part.data for part in share(takes, member)] for member in range(size)]
    reduces = bool(plan.reduction) and plan.sparse is None
    if reduces:
        receives = [[staging.scratch(len(data)) for data in pieces] for pieces in receives]
    mover.exchange([*sends[:me], [], *sends[me + 1 :]], [*receives[:me], [], *receives[me + 1 :]])
    for source, target in zip(sends[me], receives[me], strict=True):
        target[:] = source
    if reduces:
        land(plan, receives, takes)


def _all_reduce(
    plan: Plan, mover: Mover, staging: Staging, terms: list[Part], results: list[Part]
) -> None:
    dtype, reduction = _real(terms[0].dtype), unscaled(plan.reduction)
    if len(terms) == 1 and results and terms[0] is results[0]:
        mover.all_reduce(terms[0].data, dtype, reduction)
        return
    pieces = [part.data for part in terms]
    packed = pack(pieces, staging.scratch(sum(map(len, pieces))))
    mover.all_reduce(packed, dtype, reduction)
    unpack(packed, [part.data for part in results])


def room_for_sparse(records: Sequence[Record], staging: Staging) -> Layout:
    """Memory for each member's indices and values, whose sizes only the records tell."""

    def room(name: str, shape: tuple[int, ...]) -> Part:
        dtype = getattr(torch, name)
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        return Part(staging.scratch(nbytes), dtype, (name, shape))

    return [[room(*spec) for spec in record.signature.gives[0]] for record in records]


def finish(plan: Plan, staging: Staging, takes: Layout, size: int) -> None:
    """The local last step of an average, and of a sparse sum."""
    if plan.sparse is not None:
        indices, values = (
            [as_tensor(part.data, part.dtype).view(part.spec[1]) for part in column]
            for column in zip(*takes, strict=True)
        )
        total = torch.sparse_coo_tensor(
            torch.cat(indices, dim=1),
            torch.cat(values),
            plan.sparse.shape,
            device="cpu",
            check_invariants=False,
        )
        staging.write_sparse(plan.sparse, total.coalesce())
    elif plan.reduction == "AVG":
        for part in takes[0]:
            as_tensor(part.data, _real(part.dtype)).div_(size)


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype
