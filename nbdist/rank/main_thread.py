"""The rank's main thread, which alone touches the user's variables: a step at a time, in order."""

import asyncio
import contextvars
import traceback
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any

from nbdist.protocol.reports import Cell
from nbdist.rank import tracebacks

Step = Callable[[], Coroutine[Any, Any, None] | None]

_OWN_TASK = "nbdist"


class MainThread:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.cell: Cell | None = None  # The one that it is running.
        self.around_cell: list[Callable[[Cell], AbstractContextManager[None]]] = []
        self.errors: list[BaseException] = []  # The last cell's, kept for `%debug`.
        self._loop = loop
        self._steps: asyncio.Queue[Step] = asyncio.Queue()

    def post(self, step: Step) -> None:
        """Safe from any thread."""
        self._loop.call_soon_threadsafe(self._steps.put_nowait, step)

    def users_task(self) -> asyncio.Task[object] | None:
        """The task that is running at this instant, if the user's code made it."""
        task = asyncio.current_task(self._loop)
        return task if task and task.get_name() != _OWN_TASK else None

    def release_errors(self) -> None:
        """Free whatever the last cell's exceptions hold. `%debug` then has nothing to show."""
        while self.errors:
            tracebacks.release(self.errors.pop())

    def run(self) -> None:
        serving = self._loop.create_task(self._serve(), name=_OWN_TASK)
        while not serving.done():
            try:
                self._loop.run_forever()
            except KeyboardInterrupt:  # Stop ended a task, which passes that on to its awaiter.
                pass
            except SystemExit:  # From a task that a cell left behind.
                traceback.print_exc()

    async def _serve(self) -> None:
        context = contextvars.copy_context()  # One for all cells: NumPy keeps its options there.
        while True:
            step = await self._steps.get()
            try:
                if (work := step()) is not None:
                    await self._loop.create_task(work, name=_OWN_TASK, context=context)
            except Exception:
                traceback.print_exc()
