"""What `%dist_run` does on a rank."""

import builtins
import linecache
import os
import sys
import types

from nbdist.errors import NbdistError
from nbdist.features.scripts.messages import RunScript
from nbdist.features.scripts.script_imports import importing_from
from nbdist.features.scripts.script_logging import temporary_log_handlers
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    host.serve_job(RunScript, lambda job: run_script(host, job.name, job.source, job.arguments))


def run_script(host: RankHost, name: str, source: str, arguments: list[str]) -> None:
    """As `python name arguments` would, leaving the rank's own variables alone."""
    # Tracebacks must show these lines, even if an older copy of the file lies here.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    script = types.ModuleType("__main__")
    script.__file__ = os.path.abspath(name)
    folder, working_folder = os.path.dirname(script.__file__), os.getcwd()
    argv, namespace = sys.argv, sys.modules["__main__"]
    printing = sys.stdout, sys.stderr, builtins.print  # Scripts often mute all ranks but one.
    with temporary_log_handlers():  # Outermost, so that the script is no longer loaded at its end.
        try:
            sys.argv, sys.modules["__main__"] = [name, *arguments], script
            with importing_from(folder):
                exec(compile(source, name, "exec", dont_inherit=True), vars(script))
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise NbdistError(f"{name} ended with sys.exit({exit.code!r}).") from None
        finally:
            host.flush_streams()
            sys.stdout, sys.stderr, builtins.print = printing
            sys.argv, sys.modules["__main__"] = argv, namespace
            os.chdir(working_folder)
