"""Ending a script's log handlers with the script, as the end of its process would."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from nbdist.patches import Patches


@contextlib.contextmanager
def temporary_log_handlers() -> Iterator[None]:
    """A module that adds one as it is imported keeps it while loaded: it will not add it again."""
    added: list[tuple[logging.Logger, logging.Handler, dict[str, Any]]] = []

    def add_handler(logger: logging.Logger, hdlr: logging.Handler) -> None:
        if hdlr not in logger.handlers:
            added.append((logger, hdlr, _running_module()))
        plain_add(logger, hdlr)

    patches = Patches()
    plain_add = patches.set(logging.Logger, "addHandler", add_handler)
    try:
        yield
    finally:
        patches.close()
        for logger, handler, module in added:
            loaded = sys.modules.get(module.get("__name__", ""))
            if getattr(loaded, "__dict__", None) is not module:
                logger.removeHandler(handler)
                with contextlib.suppress(OSError, ValueError):  # Its stream is closed already.
                    handler.close()


def _running_module() -> dict[str, Any]:
    """The globals of the innermost script or module whose top-level code is running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((it.f_globals for it in frames if it.f_code.co_name == "<module>"), {})
