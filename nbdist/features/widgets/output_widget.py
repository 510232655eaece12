"""Filling ipywidgets' Output, and so `interact`, on the rank.

Usually the browser does it, by catching the replies to its own request. A rank's output
comes after the notebook has answered that request, when the browser no longer listens.
"""

from contextvars import ContextVar
from types import TracebackType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from nbdist.rank.rank_host import RankHost

_MAX_OUTPUTS = 500
_MAX_STREAM_CHARS = 100_000
_CUT = "[earlier output was cut]\n"


class Capture:
    """Made when the first Output widget is, so that other ranks pay nothing."""

    def __init__(self, host: RankHost) -> None:
        from ipywidgets import Output

        self._shell = host.shell
        self._entered: ContextVar[tuple[Any, ...]] = ContextVar("nbdist_outputs", default=())
        self._to_clear: WeakSet[Any] = WeakSet()
        self._named: WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = WeakKeyDictionary()
        host.patches.set(Output, "__enter__", lambda widget: self._enter(widget))
        host.patches.set(Output, "__exit__", lambda _, kind, error, trace: self._exit(error, trace))
        host.output_hooks.text.append(self._take_text)
        host.output_hooks.messages.append(self._take_display)

    @property
    def _widget(self) -> Any:
        entered = self._entered.get()
        return entered[-1] if entered else None

    def take_traceback(self, error: BaseException, lines: list[str]) -> bool:
        if self._widget is None:
            return False
        name, text = type(error).__name__, str(error)
        self._add({"output_type": "error", "ename": name, "evalue": text, "traceback": lines})
        return True

    def _enter(self, widget: Any) -> None:
        self._entered.set((*self._entered.get(), widget))

    def _exit(self, error: BaseException | None, trace: TracebackType | None) -> bool:
        try:
            if not isinstance(error, Exception):  # Stop must still end the cell.
                return False
            draw = self._shell.InteractiveTB.structured_traceback
            return self.take_traceback(error, draw(type(error), error, trace, tb_offset=0))
        finally:
            self._entered.set(self._entered.get()[:-1])

    def _take_text(self, stream: str, text: str) -> bool:
        if self._widget is not None:
            self._add({"output_type": "stream", "name": stream, "text": text})
        return self._widget is not None

    def _take_display(self, message: dict[str, Any]) -> bool:
        kind, content, widget = message["msg_type"], message["content"], self._widget
        if kind == "update_display_data":
            self._update(content)
        elif widget is not None and kind == "clear_output":
            self._to_clear.add(widget)
            if not content["wait"]:
                widget.outputs = ()
            return True
        elif widget is not None and kind in ("display_data", "execute_result"):
            self._add(output := _display_of(content))
            if display_id := _display_id(content):
                self._named.setdefault(widget, {})[display_id] = output
            return True
        return False

    def _update(self, content: dict[str, Any]) -> None:
        display_id = _display_id(content)
        for widget, named in list(self._named.items()):
            if old := named.get(display_id):
                new = named[display_id] = _display_of(content)
                widget.outputs = tuple(new if it is old else it for it in widget.outputs)

    def _add(self, output: dict[str, Any]) -> None:
        widget = self._widget
        outputs = list(widget.outputs)
        if widget in self._to_clear:
            self._to_clear.discard(widget)
            self._named.pop(widget, None)
            outputs = []
        if "text" in output:
            same_stream = outputs and outputs[-1].get("name") == output["name"]
            text = (outputs.pop()["text"] if same_stream else "") + output["text"]
            if len(text) > _MAX_STREAM_CHARS:
                text = _CUT + text[-_MAX_STREAM_CHARS // 2 :]
            output["text"] = text
        if len(outputs) >= _MAX_OUTPUTS:
            notice = {"output_type": "stream", "name": "stderr", "text": _CUT}
            outputs = [notice, *outputs[-_MAX_OUTPUTS // 2 :]]
        widget.outputs = (*outputs, output)


def _display_of(content: dict[str, Any]) -> dict[str, Any]:
    metadata = content.get("metadata") or {}
    return {"output_type": "display_data", "data": content["data"], "metadata": metadata}


def _display_id(content: dict[str, Any]) -> str:
    return str((content.get("transient") or {}).get("display_id", ""))
