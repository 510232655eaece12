"""Names the callbacks of futures alike on all ranks, so that their collectives can be told apart.

A callback runs on a thread, or at once if its future is done, so its calls fall anywhere among the
cell's own. Each call carries its callback's name, and the ranks refuse to pair different names.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from nbdist.group.rules.calls import Call, CellRun
from nbdist.group.torch_internals import relying_on_torch
from nbdist.patches import Patches


class _Scope(threading.local):
    def __init__(self) -> None:
        self.name = ""  # Of the callback that this thread is running.
        self.added: Counter[str] = Counter()


class Callbacks:
    def __init__(self, current_cell: Callable[[], CellRun | None]) -> None:
        self._current_cell = current_cell
        self._scope = _Scope()
        self._sources: MutableMapping[Any, tuple[Call, Counter[str]]] = weakref.WeakKeyDictionary()

    def running(self) -> str:
        return self._scope.name

    def follow(self, future: Any, call: Call) -> None:
        """Name this future's callbacks after its collective, whose key all members share."""
        self._sources[future] = call, Counter()

    @relying_on_torch("follow the callbacks of futures")
    def install(self, patches: Patches) -> None:
        kind: Any = torch._C.Future

        def then(future: Any, callback: Callable[[Any], Any]) -> Any:
            following = original_then(future, self._named(future, callback))
            if source := self._sources.get(future):
                self._sources[following] = source
            return following

        def add_done_callback(future: Any, callback: Callable[[Any], Any]) -> None:
            original_add(future, self._named(future, callback))

        original_then = patches.set(kind, "then", then)
        original_add = patches.set(kind, "add_done_callback", add_done_callback)

    def _named(self, future: Any, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        scope, parent = self._scope, self._scope.name
        if source := self._sources.get(future):
            call, added = source
        else:
            run = None if parent else self._current_cell()
            call, added = None, run.callbacks_added if run else scope.added
        # Counted by function, so that one rank may add a callback of its own, as for logging.
        function = getattr(callback, "func", callback)
        title = getattr(function, "__name__", type(function).__name__)
        added[title] += 1
        number = added[title]

        def run_named(done: Any) -> Any:
            outer = scope.name, scope.added
            # A call from a thread has its key only once it has run.
            scope.name, scope.added = f"{call.key if call else parent}/{title}.{number}", Counter()
            try:
                return callback(done)
            finally:
                scope.name, scope.added = outer

        return run_named
