"""A digest of a map's items, which equal items give again after the notebook has restarted."""

import contextlib
import hashlib
import secrets
import sys
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle

_PLAIN = {int, float, str, bytes, bool, type(None), list, tuple, dict}


def fingerprint(value: object) -> str:
    # A memo would tell equal strings from identical ones. Only a circle of references needs it.
    for has_memo in (False, True):
        digest = hashlib.sha256()
        pickler = _StablePickler(SimpleNamespace(write=digest.update), protocol=5)
        pickler.fast = not has_memo
        with contextlib.suppress(Exception):
            pickler.dump(value)
            return digest.hexdigest()
    return secrets.token_hex()  # What cannot be compared is never taken for the same.


class _StablePickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> object:
        """Stands in for values whose pickle differs from one process to the next."""
        if type(value) in _PLAIN:
            return None
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, FunctionType) and "<" in value.__qualname__:  # Such as a lambda.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, cells
        if isinstance(value, type | FunctionType):
            return value.__module__, value.__qualname__
        if "torch" in sys.modules:
            from nbdist.packing import tensors

            if tensors.is_plain(value):
                table, (memory,) = tensors.flatten([value.contiguous()])
                return table, hashlib.sha256(memory).digest()
        return None
