"""Bounds what IPython remembers of a rank's cells, which it would otherwise keep for ever."""

import linecache
import re
import sys
from typing import Any

CELLS_KEPT = 100

# Tracebacks and `inspect` still need the source of code that outlives its cell.
_DEFINES_CODE = re.compile(r"\b(def|class|lambda)\b")


def trim(shell: Any) -> None:
    """Call after each cell. `Out` is left alone: its values are the user's."""
    history, files = shell.history_manager, shell.compile._filename_map
    history.db_input_cache.clear()  # A rank has no database to write it to.
    for inputs in (history.input_hist_raw, history.input_hist_parsed):
        if len(inputs) > CELLS_KEPT:
            inputs[-CELLS_KEPT - 1] = ""  # The later ones keep their places.
    while len(files) > CELLS_KEPT:
        name = next(iter(files))
        variable = f"_i{files.pop(name)}"
        for names in (shell.user_ns, shell.user_ns_hidden):
            names.pop(variable, None)
        if not any(map(_DEFINES_CODE.search, linecache.getlines(name))):
            linecache.cache.pop(name, None)
    if len(history.input_hist_raw) % CELLS_KEPT == 0:  # Seldom: parsing torch again is slow.
        _forget_parsed_tracebacks()


def _forget_parsed_tracebacks() -> None:
    """`executing`, which IPython draws tracebacks with, keeps each cell's syntax tree and code."""
    if (module := sys.modules.get("executing.executing")) is None:
        return
    for owner in (module, module.Source, *module.Source.__subclasses__()):
        for name, value in list(vars(owner).items()):
            if hasattr(value, "cache_clear"):
                value.cache_clear()
            elif "_cache" in name and isinstance(value, dict):
                value.clear()
