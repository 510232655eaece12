"""`%load_ext nbdist` and `%unload_ext nbdist`."""

from functools import partial

from IPython.core.interactiveshell import InteractiveShell

from nbdist.features.completion import on_notebook as completion
from nbdist.features.debugger import on_notebook as debugger
from nbdist.features.widgets import on_notebook as widgets
from nbdist.frontend.routing import is_plain, with_spaced_rank
from nbdist.notebook.magics.installing import InstallingMagics
from nbdist.notebook.magics.lifecycle import LifecycleMagics
from nbdist.notebook.magics.measuring import MeasuringMagics
from nbdist.notebook.magics.nbdistributed import NbdistributedMagics
from nbdist.notebook.magics.replaying import ReplayingMagics
from nbdist.notebook.magics.running import RunningMagics
from nbdist.notebook.magics.serving import ServingMagics
from nbdist.notebook.magics.transfers import TransferMagics
from nbdist.notebook.state import Notebook, NotebookMagics

_MAGICS: list[type[NotebookMagics]] = [
    LifecycleMagics,
    RunningMagics,
    ReplayingMagics,
    TransferMagics,
    InstallingMagics,
    MeasuringMagics,
    NbdistributedMagics,
    ServingMagics,
]


_FEATURES = (completion, debugger, widgets)

# By shell. `%reload_ext` unloads first, and must not orphan a running cluster or server.
_loaded: dict[InteractiveShell, tuple[Notebook, list[NotebookMagics]]] = {}


def load(shell: InteractiveShell) -> None:
    if shell not in _loaded:
        notebook = Notebook(shell)
        _loaded[shell] = notebook, [magics(notebook) for magics in _MAGICS]
    unload(shell)
    notebook, groups = _loaded[shell]
    for group in groups:
        _register(notebook, group)
    for event, listener in notebook.screen.listeners().items():
        notebook.on_event(event, listener)
    router = partial(_route, notebook)
    shell.input_transformers_cleanup.append(router)
    notebook.patches.callback(shell.input_transformers_cleanup.remove, router)
    for feature in _FEATURES:
        feature.install(notebook)


def unload(shell: InteractiveShell) -> None:
    """Leave the user's kernel as it was found. A cluster runs on, for the next `%load_ext`."""
    if shell in _loaded:
        _loaded[shell][0].patches.close()


def _register(notebook: Notebook, group: NotebookMagics) -> None:
    manager = notebook.shell.magics_manager
    for kind, magics in group.magics.items():
        table = manager.magics[kind]
        notebook.patches.callback(table.update, {it: table[it] for it in magics if it in table})
        for name in magics:
            notebook.patches.callback(table.pop, name, None)
    manager.register(group)
    notebook.patches.callback(manager.registry.pop, type(group).__name__, None)


def _route(notebook: Notebook, lines: list[str]) -> list[str]:
    if notebook.automatic and is_plain("".join(lines)) and _is_the_users(notebook):
        return ["%%distributed\n", *lines]
    return [with_spaced_rank(lines[0]), *lines[1:]] if lines else lines


def _is_the_users(notebook: Notebook) -> bool:
    """Editors run code of their own in the kernel, for instance to list its variables."""
    kernel = getattr(notebook.shell, "kernel", None)
    request = kernel.get_parent("shell").get("content", {}) if kernel else {}
    return not request.get("silent") and request.get("store_history", True)
