"""Tab and Shift-Tab in the ranks' code, answered by one idle rank."""

from collections.abc import Iterator
from typing import Any, TypeVar

from IPython.core.completer import Completion

from nbdist.errors import NbdistError
from nbdist.features.completion.messages import Complete, Inspect
from nbdist.features.completion.rank_code import RankCode, rank_code_at
from nbdist.frontend.notebook_host import NotebookHost
from nbdist.protocol.encoding import Request
from nbdist.ranks import parse_ranks

_ANSWER_SECONDS = 8  # Jedi's first look at torch takes seconds, on a rank as in the notebook.


R = TypeVar("R")


def install(host: NotebookHost) -> None:
    _RankCompletion(host)


class _RankCompletion:
    """Stands in front of the notebook's completer. A matcher could only add to it, and
    would leave the notebook's own names on offer where the ranks have none."""

    def __init__(self, host: NotebookHost) -> None:
        self._host = host
        self._complete_here = host.patches.set(host.shell.Completer, "completions", self._complete)
        if kernel := getattr(host.shell, "kernel", None):
            self._inspect_here = host.patches.set(kernel, "do_inspect", self._inspect)

    def _complete(self, text: str, offset: int) -> Iterator[Completion]:
        found = None
        if code := rank_code_at(text, offset, self._host.automatic):
            question = Complete(text[code.start : code.end], offset - code.start)
            found = self._ask(code, question, [])
        if code is None or found is None:
            yield from self._complete_here(text, offset)
            return
        for it in found:
            start, end = code.start + it.start, code.start + it.end
            yield Completion(start, end, it.text, type=it.type, signature=it.signature)

    def _inspect(self, text: str, cursor: int, detail: int = 0, *args: Any, **kwargs: Any) -> Any:
        if code := rank_code_at(text, cursor, self._host.automatic):
            question = Inspect(text[code.start : code.end], cursor - code.start, detail)
            if (data := self._ask(code, question, {})) is not None:
                return {"status": "ok", "found": bool(data), "data": data, "metadata": {}}
        return self._inspect_here(text, cursor, detail, *args, **kwargs)

    def _ask(self, code: RankCode, question: Request[R], nothing: R) -> R | None:
        """None if no rank is free. A keystroke is no place for an error."""
        if (cluster := self._host.cluster) is None:
            return None
        try:
            ranks = parse_ranks(code.ranks, cluster.membership.size)
        except NbdistError:
            return None
        if not (idle := cluster.membership.ranks_in("idle", among=ranks)):
            return None
        try:
            with cluster.messenger.passing_stop_to(idle[:1]):
                answers = cluster.messenger.call(idle[:1], question)
                return cluster.messenger.gather(answers, _ANSWER_SECONDS)[idle[0]]
        except NbdistError:
            return nothing
