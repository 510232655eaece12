"""Finds the user's code among the stack frames."""

import functools
import gc
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Collection
from types import FrameType

import torch


def _folder(path: str) -> str:
    return os.path.normcase(os.path.join(path, ""))


_OURS = (
    _folder(os.path.dirname(torch.__file__)),
    _folder(os.path.dirname(os.path.dirname(__file__))),
)
_CELL_FILE = re.compile(r"<ipython-input-([0-9]+)-")
_STANDARD_LIBRARY = (_folder(sysconfig.get_path("stdlib")), "<frozen ")


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


@functools.lru_cache(maxsize=4096)
def _is_plumbing(filename: str) -> bool:
    path = os.path.normcase(filename)
    if path.startswith(_OURS) or path.endswith("typing_extensions.py"):
        return True
    return path.startswith(_STANDARD_LIBRARY) and not _is_installed(path)


def thread_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame."""
    # Python 3.11 deadlocks if a collection inside this call frees a `threading.local`.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame outside torch, nbdist and the standard library."""
    while frame and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def cell_number_of(filename: str) -> int | None:
    match = _CELL_FILE.match(filename)
    return int(match[1]) if match else None


def name_file(filename: str) -> str:
    number = cell_number_of(filename)
    return os.path.basename(filename) if number is None else f"cell {number}"


def name_line(frame: FrameType | None) -> str:
    if frame is None:
        return "a background thread"
    return f"{name_file(frame.f_code.co_filename)}, line {frame.f_lineno}"


def threads_run_users_code(ignored: Collection[int | None]) -> bool:
    """Whether some thread may yet call torch.distributed. Libraries' helper threads will not."""
    for thread in threading.enumerate():
        if thread.ident in ignored or thread.name.startswith("nbdist"):
            continue
        if isinstance(thread, threading.Timer):
            return True
        # Not kept in a variable: with this very frame in it, it would hold every thread's tensors.
        frame = users_frame(thread_frames().get(thread.ident or 0))
        while frame and _is_installed(frame.f_code.co_filename):
            frame = users_frame(frame.f_back)
        if frame:
            return True
    return False
