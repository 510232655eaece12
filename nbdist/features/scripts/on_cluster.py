"""Reading the script that `%dist_run` sends."""

import tokenize
from collections.abc import Sequence
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.features.scripts.messages import RunScript

_MAX_SCRIPT_BYTES = 4 * 2**20


def job_that_runs(script: Path, arguments: Sequence[str]) -> RunScript:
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
    return RunScript(name, source, list(map(str, arguments)))
