"""Refusing collectives in code that a rank runs by itself, where no other rank would join them."""

import contextlib
import threading
from collections.abc import Iterator

from nbdist.errors import CollectiveAbandoned
from nbdist.group.torch_autograd import is_waiting_for_backward

_MAIN = threading.main_thread().ident or 0
_work = _advice = ""


@contextlib.contextmanager
def alone(work: str, advice: str = "Call it from a cell instead.") -> Iterator[None]:
    """For the main thread. `work` is a noun, such as "a widget's callback"."""
    global _work, _advice
    _work, _advice = work, advice
    try:
        yield
    finally:
        _work = ""


@contextlib.contextmanager
def not_alone() -> Iterator[None]:
    """Lifts `alone`, for calls that the other ranks do make too."""
    global _work
    work, _work = _work, ""
    try:
        yield
    finally:
        _work = work


def check_not_alone(kind: str, ranks: tuple[int, ...]) -> None:
    if not _work or len(ranks) == 1 or kind.endswith(("send", "recv")):
        return
    if threading.get_ident() == _MAIN or is_waiting_for_backward(_MAIN):
        raise CollectiveAbandoned(
            f"{kind} cannot run in {_work}, which each rank runs by itself. {_advice}"
        )
