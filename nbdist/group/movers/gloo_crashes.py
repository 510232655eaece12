"""Outliving an error on Gloo's I/O thread, on Linux.

That thread catches nothing, so a connection that fails at the wrong instant, as between a read and
the write that answers it, aborts the process. Here the thread is parked instead. It keeps its
locks, so its group can neither be used nor freed. Which group that is cannot be told, so all that
exist are given up.
"""

import atexit
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

_THREAD_NAME = b"gloo_tcp_loop\n"
_Handler = ctypes.CFUNCTYPE(None)


class Group(Protocol):
    may_have_crashed: bool


_groups: list[weakref.ref[Group]] = []


def keep_for_ever(it: object) -> None:
    """Even through the interpreter's exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(it))


def watch(group: Group) -> None:
    _groups.append(weakref.ref(group, _groups.remove))


@functools.cache
def survive_crashes() -> None:
    set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
    set_terminate.argtypes, set_terminate.restype = [_Handler], _Handler
    handler = _Handler(lambda: _on_terminate(usual))
    keep_for_ever(handler)
    usual: Callable[[], None] = set_terminate(handler)
    atexit.register(set_terminate, usual)


def _on_terminate(usual: Callable[[], None]) -> None:
    try:
        if Path("/proc/thread-self/comm").read_bytes() == _THREAD_NAME:
            for group in filter(None, [it() for it in _groups.copy()]):
                keep_for_ever(group)
                group.may_have_crashed = True
            threading.Event().wait()
    finally:
        usual()  # It prints the error, and aborts.
