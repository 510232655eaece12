"""The reduce operations, on raw host memory."""

from collections.abc import Callable, Sequence

import torch

Memory = memoryview | bytearray

# Those that a transport sees. AVG and PREMUL_SUM are a SUM with scaling after or before it.
_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_SCALED = ("AVG", "PREMUL_SUM")
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def check_reducible(reduction: str, dtype: torch.dtype) -> None:
    if reduction not in _COMBINE and reduction not in _SCALED:
        raise ValueError(f"ReduceOp.{reduction} is not a reduction.")
    if dtype in _FLOATS:
        if reduction in ("BAND", "BOR", "BXOR"):
            raise RuntimeError(f"Cannot use ReduceOp.{reduction} with non-integral dtype {dtype}.")
    elif dtype in _INTEGERS:
        if reduction in _SCALED:
            raise RuntimeError(f"Cannot use ReduceOp.{reduction} with integral dtype {dtype}.")
    elif not dtype.is_complex:
        raise RuntimeError(f"Invalid scalar type: {dtype} can be moved, but not reduced.")
    elif reduction != "SUM" and reduction not in _SCALED:
        raise ValueError(f"ReduceOp.{reduction} does not support complex tensors.")


def unscaled(reduction: str) -> str:
    return "SUM" if reduction in _SCALED else reduction


def as_tensor(memory: Memory, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor on the same memory, with no autograd history."""
    if not len(memory):
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def combine(total: Memory, terms: Sequence[Memory], dtype: torch.dtype, reduction: str) -> None:
    """Fold the terms into `total`, from left to right."""
    result, operation = as_tensor(total, dtype), _COMBINE[reduction]
    for term in terms:
        operation(result, as_tensor(term, dtype), out=result)
