"""Describing a cell's exception for the notebook, and letting go of it afterwards."""

import gc
import os
import sys
import traceback
from types import FrameType, TracebackType

from nbdist.errors import CollectiveError, NbdistError
from nbdist.group.callsite import cell_number_of, name_file
from nbdist.protocol.messages import CellFault

_MAX_CHARS = 50_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JOB_RUNNER = os.path.join(os.path.dirname(__file__), "jobs.py")
_RUNNERS = _JOB_RUNNER, os.path.join(os.path.dirname(__file__), "errands.py")


def explains_itself(error: BaseException | None) -> bool:
    """Ours already name the lines, and the frames under them are only plumbing."""
    return isinstance(error, CollectiveError | NbdistError)


def fault_of(error: BaseException, shown: list[str]) -> CellFault:
    """`shown` is the traceback as IPython drew it."""
    name = type(error).__name__
    try:
        message = str(error)
    except Exception:
        message = "(its __str__ failed)"
    text = "\n".join(shown) or f"{name}: {message}"
    return CellFault(name, _bounded(message), _bounded(text), _missing(error))


def stop_of(error: BaseException | None) -> CellFault:
    """Where Stop found the user's code."""
    frames = from_users_code(traceback.extract_tb(error.__traceback__)) if error else []
    own = [
        frame
        for frame in frames
        if frame.filename == frames[0].filename or cell_number_of(frame.filename) is not None
    ]
    return CellFault("KeyboardInterrupt", place(own[-1]) if own else "", "")


def from_users_code(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """The stack from the cell, script or errand onwards, without nbdist's frames."""
    cells = [at for at, frame in enumerate(frames) if cell_number_of(frame.filename) is not None]
    runs = [at + 1 for at, frame in enumerate(frames) if frame.filename in _RUNNERS]
    start = (runs or cells or [len(frames)])[0]
    return [frame for frame in frames[start:] if not frame.filename.startswith(_PACKAGE)]


def job_traceback(whole: TracebackType | None) -> TracebackType | None:
    """The part in the user's code, such as a script, if a job was running."""
    while whole and whole.tb_frame.f_code.co_filename != _JOB_RUNNER:
        whole = whole.tb_next
    while whole and whole.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        whole = whole.tb_next
    return whole


def place(frame: traceback.FrameSummary) -> str:
    return f"{name_file(frame.filename)}, line {frame.lineno}: {frame.line}"


def _missing(error: BaseException) -> str:
    if isinstance(error, NameError | ModuleNotFoundError):
        return error.name or ""
    if isinstance(error, FileNotFoundError) and error.filename is not None:
        return str(error.filename)
    return ""


def _bounded(text: str) -> str:
    if len(text) > _MAX_CHARS:
        half = _MAX_CHARS // 2
        text = f"{text[:half]}\n[{len(text) - _MAX_CHARS:,} characters cut]\n{text[-half:]}"
    return text


def release(error: BaseException) -> None:
    """Free the tensors that the exception and its frames hold, without waiting for a collection."""
    chain, seen = [error], set()
    while chain:
        link = chain.pop()
        if id(link) not in seen:
            seen.add(id(link))
            for frame, _ in traceback.walk_tb(link.__traceback__):
                _empty(frame)
            if isinstance(link, AttributeError):
                link.obj = None
            chain += filter(None, (link.__cause__, link.__context__))
            chain += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)


def _empty(frame: FrameType) -> None:
    # The collector tracks a frame only once it has ended. Clearing a paused one would close it.
    if gc.is_tracked(frame):
        frame.clear()
        # Before Python 3.13, drawing a traceback copies the locals. A read brings the copy in line.
        _ = frame.f_locals
