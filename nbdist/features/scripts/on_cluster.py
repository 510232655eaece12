"""Cells that nbdist writes itself. Users' text enters them only as Python literals."""

import tokenize
from collections.abc import Sequence
from pathlib import Path

from nbdist.errors import NbdistError

_HELPERS = "__import__('nbdist.features.scripts.on_rank').runtime.scripts"
_MAX_SCRIPT_BYTES = 4 * 2**20


def cell_that_runs(script: Path, arguments: Sequence[str]) -> str:
    try:
        if script.stat().st_size > _MAX_SCRIPT_BYTES:
            raise NbdistError(f"{script} is over 4 MiB: send its data with %dist_upload instead.")
        with tokenize.open(script) as file:
            source = file.read()
    except OSError as error:
        raise NbdistError(
            f"Cannot read {script} ({error.strerror}): give a path from {Path.cwd()}."
        ) from None
    except (SyntaxError, UnicodeDecodeError):
        raise NbdistError(f"{script} is not Python text: save it as UTF-8.") from None
    inside = not script.is_absolute() and ".." not in script.parts
    name = script.as_posix() if inside else script.name
    return f"{_HELPERS}.run_script({name!r}, {source!r}, {list(map(str, arguments))!r})"


def cell_that_resyncs(names: Sequence[str], source: int) -> str:
    if not names or not all(name.isidentifier() for name in names):
        raise NbdistError(
            "Name the ranks' variables to copy, as in `%dist_resync model optimizer`."
        )
    return f"{_HELPERS}.resync_variables(globals(), {list(names)!r}, {source!r})"
