"""Answering Tab and Shift-Tab from this rank's variables."""

from typing import Any

from nbdist.features.completion.messages import Complete, Inspect, Suggestion
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    errands = host.errands
    errands.serve(Complete, "a completion", lambda asked: _complete(host, asked))
    errands.serve(Inspect, "an inspection", lambda asked: _inspect(host, asked))


def _complete(host: RankHost, asked: Complete) -> list[Suggestion]:
    # Live objects answer at once. Jedi sees further, but takes seconds to read torch.
    found = _suggest(host.shell.Completer, asked, use_jedi=False)
    if all(it.type == "magic" for it in found) and not host.errands.was_stopped:
        found = _suggest(host.shell.Completer, asked, use_jedi=True)
    return found


def _suggest(completer: Any, asked: Complete, use_jedi: bool) -> list[Suggestion]:
    from IPython.core.completer import provisionalcompleter  # Slow, and seldom needed.

    completer.use_jedi = use_jedi
    found = []
    with provisionalcompleter():
        for it in completer.completions(asked.code, asked.cursor):
            dot = int(it.type == "attribute" and it.text.startswith("."))
            text = it.text[dot:]
            found.append(
                Suggestion(it.start + dot, it.end, text, it.type or "", it.signature or "")
            )
    return found


def _inspect(host: RankHost, asked: Inspect) -> dict[str, str]:
    data = host.kernel.do_inspect(asked.code, asked.cursor, asked.detail)["data"]
    return {kind: text for kind, text in data.items() if isinstance(text, str)}
