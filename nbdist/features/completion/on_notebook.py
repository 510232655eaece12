"""Tab and Shift-Tab in the ranks' code, answered by one idle rank."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.completer import Completion
from msgspec import Struct

from nbdist.errors import NbdistError
from nbdist.net.switchboard import sendable
from nbdist.notebook.routing import RankCode, rank_code_at
from nbdist.notebook.state import Notebook
from nbdist.protocol.habits import Complete, Inspect, Suggestion
from nbdist.ranks import parse_ranks

_ANSWER_SECONDS = 8  # Jedi's first look at torch takes seconds, on a rank as in the notebook.


class RankCompletion:
    """Stands in front of the notebook's completer. A matcher could only add to it, and
    would leave the notebook's own names on offer where the ranks have none."""

    def __init__(self, notebook: Notebook, is_automatic: Callable[[], bool]) -> None:
        self._notebook, self._is_automatic = notebook, is_automatic
        completer: Any = notebook.shell.Completer
        self._complete_here, completer.completions = completer.completions, self._complete
        if kernel := getattr(notebook.shell, "kernel", None):
            self._inspect_here, kernel.do_inspect = kernel.do_inspect, self._inspect

    def _complete(self, text: str, offset: int) -> Iterator[Completion]:
        found = None
        if code := rank_code_at(text, offset, self._is_automatic()):
            question = Complete(sendable(text[code.start : code.end]), offset - code.start)
            found = self._ask(code, question, list[Suggestion])
        if code is None or found is None:
            yield from self._complete_here(text, offset)
            return
        for it in found:
            start, end = code.start + it.start, code.start + it.end
            yield Completion(start, end, it.text, type=it.type, signature=it.signature)

    def _inspect(self, text: str, cursor: int, detail: int = 0, *args: Any, **kwargs: Any) -> Any:
        if code := rank_code_at(text, cursor, self._is_automatic()):
            question = Inspect(sendable(text[code.start : code.end]), cursor - code.start, detail)
            if (data := self._ask(code, question, dict[str, str])) is not None:
                return {"status": "ok", "found": bool(data), "data": data, "metadata": {}}
        return self._inspect_here(text, cursor, detail, *args, **kwargs)

    def _ask(self, code: RankCode, question: Struct, form: Any) -> Any:
        """None if no rank is free. A keystroke is no place for an error."""
        try:
            session = self._notebook.session
            ranks = parse_ranks(code.ranks, session.settings.size)
        except NbdistError:
            return None
        hub, free = session.hub, session.formation.ready.difference(list(session.runs.busy))
        rank = next((it for it in ranks if it in free and hub.is_reachable(it)), None)
        if rank is None:
            return None
        try:
            answer = hub.call([rank], question, form)[rank]
            return hub.result(rank, answer, time.monotonic() + _ANSWER_SECONDS)
        except NbdistError:
            return form()
