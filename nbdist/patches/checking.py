"""Whether a row of the table still fits its library. Nothing here imports one."""

import contextlib
import functools
import inspect
import platform
import re
import sys
from pathlib import Path

from nbdist.patches.table import REASONS, TARGETS, Target

reports: dict[Target, str] = {}  # Those that this process has printed.
_fitting: set[Target] = set()  # A patch hides what it replaces, so each is checked only once.


def owner_of(target: Target) -> object:
    """The class or module that should have it. None if that is missing, or not imported yet."""
    path = target.attribute.split(".")[:-1]
    module: object = sys.modules.get(target.module)
    return functools.reduce(lambda at, name: getattr(at, name, None), path, module)


def target_of(owner: object, name: str) -> Target | None:
    """An instance counts as its class."""
    named = (it for it in TARGETS.values() if it.name == name)
    return next((it for it in named if owner_of(it) in (owner, *type(owner).__mro__)), None)


def check(target: Target) -> None:
    if target in _fitting or target in reports:
        return
    if problem := misfit(target):
        version = getattr(sys.modules[target.library], "__version__", "")
        library = f"{target.library} {version}".strip()
        reports[target] = (
            f"{library} on {platform.node()} has changed something that nbdist needs to "
            f"{REASONS[target]} ({target.path} {problem}), so do not rely on that. "
            f"Upgrade nbdist there, or install another version of {target.library}."
        )
        print(reports[target], file=sys.stderr)
    elif target.module in sys.modules:
        _fitting.add(target)


def misfit(target: Target) -> str:
    """Empty if it fits. Before its module is imported, only the file can be looked for."""
    version = str(getattr(sys.modules.get(target.library), "__version__", ""))
    if not re.match(target.versions, version):
        return ""
    module = sys.modules.get(target.module)
    if module is None:
        folders = getattr(sys.modules.get(target.library), "__path__", ())
        places = [Path(it, *target.module.split(".")[1:]) for it in folders]
        exists = any(it.is_dir() or it.with_suffix(".py").exists() for it in places)
        return "is gone" if places and not exists else ""
    if target.name and not hasattr(owner_of(target), target.name):
        return "is gone"
    if target.parameters:
        found = ", ".join(inspect.signature(getattr(owner_of(target), target.name)).parameters)
        if not re.fullmatch(target.parameters.replace(", ...", "(, .*)?"), found):
            return f"takes ({found}), not ({target.parameters})"
    with contextlib.suppress(OSError):  # It was installed without its source.
        if target.text and not re.search(target.text, inspect.getsource(module), re.DOTALL):
            return f"no longer has the text {target.text!r}"
    return ""
