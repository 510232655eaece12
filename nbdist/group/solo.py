"""Giving a rank a second set of process groups, which stands in for the cluster's during a cell."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from nbdist.group import torch_internals

_outsiders: frozenset[threading.Thread] | None = None  # They still see the cluster's groups.


def is_solo() -> bool:
    """Whether the calling thread is in a world of one."""
    outsiders = _outsiders
    return outsiders is not None and threading.current_thread() not in outsiders


@contextlib.contextmanager
def standing_in(groups: Any) -> Iterator[None]:
    """For the main thread and those that it starts.

    Older threads keep the cluster: one may be training, and another may seat a new rank.
    """
    global _outsiders
    with torch_internals.replacing_group_table(groups, is_solo):
        _outsiders = frozenset(filter(_is_outsider, threading.enumerate()))
        try:
            yield
        finally:
            _outsiders = None


def _is_outsider(thread: threading.Thread) -> bool:
    # Python knows autograd's threads as dummies, and they work for whoever calls `backward`.
    return thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread)
