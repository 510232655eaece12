"""Answering Tab and Shift-Tab from this rank's variables."""

from nbdist.runtime.kernel import RankKernel
from nbdist.runtime.parts import Parts
from nbdist.wire.habits import Complete, Inspect, Suggestion
from nbdist.wire.packets import sendable


def install(parts: Parts) -> None:
    board, kernel = parts.link.board, parts.kernel
    board.serve(Complete, lambda asked: _complete(kernel, asked), parts.main.post)
    board.serve(Inspect, lambda asked: _inspect(kernel, asked), parts.main.post)


def _complete(kernel: RankKernel, asked: Complete) -> list[Suggestion]:
    from IPython.core.completer import provisionalcompleter  # Slow, and seldom needed.

    with provisionalcompleter():
        return [
            Suggestion(it.start, it.end, sendable(it.text), it.type or "", it.signature or "")
            for it in kernel.shell.Completer.completions(asked.code, asked.cursor)
        ]


def _inspect(kernel: RankKernel, asked: Inspect) -> dict[str, str]:
    data = kernel.do_inspect(asked.code, asked.cursor, asked.detail)["data"]
    return {kind: sendable(text) for kind, text in data.items() if isinstance(text, str)}
