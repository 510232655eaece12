"""Every collective, as what each rank gives to each member and takes from it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nbdist.group.transport.reductions import as_tensor, check_reducible
from nbdist.group.transport.staging import Part, Staging

# The parts for each member. A single entry applies to all of them.
Layout = list[list[Part]]


@dataclass(slots=True)
class Plan:
    """A collective's arguments. `root` counts within the group."""

    kind: str
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    root: int | None = None
    reduction: str = ""
    factor: float | torch.Tensor | None = None  # PREMUL_SUM's.
    input_rows: Sequence[int] = ()
    output_rows: Sequence[int] = ()
    sparse: torch.Tensor | None = None  # The result goes here; `inputs` are indices and values.
    timeout: float | None = None


_Rule = Callable[[list[Part], int, int | None, Sequence[int]], Layout]


def _whole(parts: list[Part], size: int, root: int | None, rows: Sequence[int]) -> Layout:
    """All of the tensors, for every member."""
    return [parts]


def _root_only(parts: list[Part], size: int, root: int | None, rows: Sequence[int]) -> Layout:
    return [parts if member == root else [] for member in range(size)]


def _listed(parts: list[Part], size: int, root: int | None, rows: Sequence[int]) -> Layout:
    """The list holds the first member's tensors, then the second's, and so on."""
    each = len(parts) // size
    return [parts[member * each : (member + 1) * each] for member in range(size)]


def _split(parts: list[Part], size: int, root: int | None, rows: Sequence[int]) -> Layout:
    """Each tensor is cut into equal pieces, or into these numbers of rows."""
    layout: Layout = [[] for _ in range(size)]
    for data, dtype, (name, shape) in parts:
        counts = [count * math.prod(shape[1:]) for count in rows] or [
            math.prod(shape) // size
        ] * size
        ends = itertools.accumulate(counts)
        for pieces, count, end in zip(layout, counts, ends, strict=True):
            piece = data[(end - count) * dtype.itemsize : end * dtype.itemsize]
            pieces.append(Part(piece, dtype, (name, (count,))))
    return layout


class _Operation(NamedTuple):
    gives: _Rule
    takes: _Rule


OPERATIONS = {
    "barrier": _Operation(_whole, _whole),
    "monitored_barrier": _Operation(_whole, _whole),
    "broadcast": _Operation(_whole, _root_only),
    "all_reduce": _Operation(_whole, _whole),
    "reduce": _Operation(_root_only, _whole),
    "all_gather": _Operation(_whole, _listed),
    "all_gather_into_tensor": _Operation(_whole, _split),
    "gather": _Operation(_root_only, _listed),
    "scatter": _Operation(_listed, _root_only),
    "reduce_scatter": _Operation(_listed, _whole),
    "reduce_scatter_tensor": _Operation(_split, _whole),
    "all_to_all": _Operation(_listed, _listed),
    "all_to_all_single": _Operation(_split, _split),
}


def validate(plan: Plan, size: int) -> None:
    """Raise for what is wrong whatever the other ranks pass. Gloo raises RuntimeError too."""
    if plan.root is not None and not 0 <= plan.root < size:
        raise RuntimeError(f"{plan.kind}: invalid root rank {plan.root} in a group of {size}.")
    gives, takes = OPERATIONS[plan.kind]
    for rule, role, tensors, rows, others in (
        (gives, "input", plan.inputs, plan.input_rows, plan.outputs),
        (takes, "output", plan.outputs, plan.output_rows, plan.inputs),
    ):
        for tensor in tensors:
            check_dense(plan.kind, tensor)
            if rule is _split:
                _check_split(f"{plan.kind}: the {role}", tensor, rows, size, gives is takes)
        if rule is _listed and (tensors or plan.root is None):
            expected = size if gives is takes else size * len(others)
            if len(tensors) != expected:
                raise RuntimeError(
                    f"{plan.kind}: invalid {role} tensor list: expected length {expected} "
                    f"in a group of {size}, got {len(tensors)}."
                )
    if plan.reduction and plan.sparse is None:
        for tensor in plan.inputs:
            check_reducible(plan.reduction, tensor.dtype)


def check_dense(kind: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise RuntimeError(f"{kind} needs dense tensors. Only all_reduce takes sparse COO ones.")


def _check_split(
    what: str, tensor: torch.Tensor, rows: Sequence[int], size: int, by_rows: bool
) -> None:
    total = len(tensor) if by_rows and tensor.dim() else tensor.numel()
    if not rows and total % size:
        raise RuntimeError(
            f"{what} of shape {list(tensor.shape)} does not divide equally among {size} ranks."
        )
    if rows and (len(rows) != size or sum(rows) != total or min(rows) < 0):
        raise RuntimeError(
            f"{what}'s split sizes {list(rows)} must be {size} counts that add up to "
            f"its {total} rows."
        )


def lay_out(plan: Plan, staging: Staging, size: int) -> tuple[Layout, Layout]:
    """Bring the tensors to the host. Returns what this rank gives, and what it takes."""
    in_place = plan.inputs is plan.outputs and plan.factor is None
    # As on Gloo, all inputs are read before any output is written, and outputs are written in
    # order. Transports keep neither order, so whatever overlaps goes through a copy.
    tangled = _overlap(plan.outputs)
    if in_place:
        write = plan.kind != "broadcast"
        inputs = outputs = [staging.part(tensor, True, write, tangled) for tensor in plan.inputs]
    else:
        private = plan.factor is not None or _overlap([*plan.inputs, *plan.outputs])
        inputs = [staging.part(tensor, True, False, private) for tensor in plan.inputs]
        outputs = [staging.part(tensor, False, True, tangled) for tensor in plan.outputs]
    if plan.factor is not None:
        for part in inputs:
            as_tensor(part.data, part.dtype).mul_(float(plan.factor))
    gives, takes = OPERATIONS[plan.kind]
    return (
        gives(inputs, size, plan.root, plan.input_rows),
        takes(outputs, size, plan.root, plan.output_rows),
    )


def _overlap(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any two may share host memory. A device's tensors are copied in any case."""
    if len(tensors) < 2:
        return False
    spans = sorted(_span(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel())
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum([(length - 1) * stride for length, stride in steps])
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
