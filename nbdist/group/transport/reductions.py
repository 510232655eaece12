"""The reduce operations, on raw host memory."""

from collections.abc import Callable, Sequence

import numpy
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
# For the dtypes that it has, numpy starts up faster, and never wakes a pool of threads.
_NUMPY_COMBINE: dict[str, numpy.ufunc] = {
    "SUM": numpy.add,
    "PRODUCT": numpy.multiply,
    "MIN": numpy.minimum,
    "MAX": numpy.maximum,
}
_NUMPY_DTYPES = {
    getattr(torch, name): numpy.dtype(name) for name in ("float32", "float64", "int32", "int64")
}
SCALED = ("AVG", "PREMUL_SUM")
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def check_reducible(reduction: str, dtype: torch.dtype) -> None:
    if reduction not in _COMBINE and reduction not in SCALED:
        raise ValueError(f"ReduceOp.{reduction} is not a reduction.")
    if dtype in _FLOATS:
        if reduction in ("BAND", "BOR", "BXOR"):
            raise RuntimeError(f"Cannot use ReduceOp.{reduction} with non-integral dtype {dtype}.")
    elif dtype in _INTEGERS:
        if reduction in SCALED:
            raise RuntimeError(f"Cannot use ReduceOp.{reduction} with integral dtype {dtype}.")
    elif not dtype.is_complex:
        raise RuntimeError(f"Invalid scalar type: {dtype} can be moved, but not reduced.")
    elif reduction != "SUM" and reduction not in SCALED:
        raise ValueError(f"ReduceOp.{reduction} does not support complex tensors.")


def unscaled(reduction: str) -> str:
    return "SUM" if reduction in SCALED else reduction


def as_tensor(memory: Memory, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor on the same memory, with no autograd history."""
    if not len(memory):
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype)


def combine(total: Memory, terms: Sequence[Memory], dtype: torch.dtype, reduction: str) -> None:
    """Fold the terms into `total`, from left to right."""
    if dtype in _NUMPY_DTYPES and reduction in _NUMPY_COMBINE:
        array = numpy.frombuffer(total, _NUMPY_DTYPES[dtype])
        with numpy.errstate(all="ignore"):  # Overflow is routine under mixed precision.
            for term in terms:
                _NUMPY_COMBINE[reduction](array, numpy.frombuffer(term, array.dtype), out=array)
        return
    result, operation = as_tensor(total, dtype), _COMBINE[reduction]
    for term in terms:
        operation(result, as_tensor(term, dtype), out=result)
