"""The variables that tests leave on shared ranks. Files reach a process in any order."""

import types


def forget(namespace, given):
    """Runs on a rank. Imports stay, since they mean the same in every file."""
    for name, value in list(namespace.items()):
        is_defined = isinstance(value, type | types.FunctionType)
        is_import = isinstance(value, types.ModuleType) or (
            is_defined and value.__module__ != "__main__"
        )
        if not (is_import or name in given or name.startswith("_")):
            del namespace[name]
