"""Python under Wine runs this at start-up. It saves most of an import's questions about files.

Each is a round trip to Wine's server, and importing torch asks ten thousand. Only the installed
libraries, which never change, are treated so: nbdist and the tests' own files are not.
"""

import functools
import importlib._bootstrap_external as importing
import inspect
import os
import sys

_LIBRARIES = (sys.base_prefix + os.sep, os.environ["WINDOWS_TORCH"].replace("/", os.sep) + os.sep)
_stat, _getmodule = importing._path_stat, inspect.getmodule


@functools.cache
def _listing(folder):
    with os.scandir(folder) as entries:
        return {entry.name.lower(): entry for entry in entries}


def stat(path):
    if not path.startswith(_LIBRARIES):
        return _stat(path)
    folder, name = os.path.split(path)
    if entry := _listing(folder).get(name.lower()):
        return entry.stat()
    raise FileNotFoundError(path)


def getmodule(thing, _filename=None):
    """torch asks this about its own frames, and inspect would resolve every module's path."""
    if inspect.isframe(thing) and thing.f_code.co_filename.startswith(_LIBRARIES):
        return sys.modules.get(thing.f_globals.get("__name__"))
    return _getmodule(thing, _filename)


importing._path_stat, inspect.getmodule = stat, getmodule
