"""Widgets made on a rank: their state goes to the browser, and their callbacks run here."""

import json
import sys
import threading
from collections import deque
from typing import Any

from nbdist.errors import NbdistError
from nbdist.features.widgets.comm_outbox import CommOutbox, Message, is_update, merge_updates
from nbdist.features.widgets.output_widget import Capture
from nbdist.net.switchboard import Caller
from nbdist.protocol.habits import CommMessage
from nbdist.rank.rank_host import Parts


class Widgets:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._shell = parts, parts.kernel.shell
        self._outbox = CommOutbox(parts.link)
        self._capture: Capture | None = None
        self._made_in: dict[str, int] = {}  # Each comm's cell, where its callbacks print.
        self._inbox: deque[Message] = deque()
        self._lock = threading.Lock()
        self._in_callback = False

        parts.displays.handlers.update(
            comm_open=self._on_open, comm_msg=self._outbox.put, comm_close=self._on_close
        )
        parts.link.board.on(CommMessage, self._receive)
        self._shell.events.register("post_run_cell", lambda _: self._outbox.flush())
        self._keep_traceback = self._shell._showtraceback
        self._shell._showtraceback = self._show_traceback  # type: ignore[method-assign]

    def _on_open(self, message: Message) -> None:
        self._made_in[message["content"]["comm_id"]] = self._parts.origins.current()
        if self._capture is None and "ipywidgets" in sys.modules:
            self._capture = Capture(self._parts)
        self._outbox.put(message)

    def _on_close(self, message: Message) -> None:
        self._made_in.pop(message["content"]["comm_id"], None)
        self._outbox.put(message)

    def _show_traceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        if self._capture and self._capture.take_traceback(evalue, stb):
            return
        if self._in_callback:  # No cell's end will report it.
            print("\n".join(stb), file=sys.stderr)
        else:
            self._keep_traceback(etype, evalue, stb)

    def _receive(self, relayed: CommMessage, _: Caller) -> None:
        message = json.loads(relayed.json)
        message |= {"msg_type": relayed.kind, "buffers": [memoryview(it) for it in relayed.buffers]}
        with self._lock:
            # A dragged slider would otherwise queue a slow callback for every step.
            if self._inbox and _supersedes(message, self._inbox[-1]):
                self._inbox.append(merge_updates(self._inbox.pop(), message))
                return
            self._inbox.append(message)
        self._parts.main.post(self._handle_next)

    async def _handle_next(self) -> None:
        with self._lock:
            message = self._inbox.popleft()
        kernel, comm_id = self._parts.kernel, message["content"]["comm_id"]
        try:
            if comm_id in self._made_in:
                self._parts.origins.enter(self._made_in[comm_id])
                kernel.set_parent([], message)
                self._call_back(message)
        except NbdistError as error:
            print(error, file=sys.stderr)
        finally:
            if message["msg_type"] == "comm_close":
                self._made_in.pop(comm_id, None)
            self._outbox.flush()

    def _call_back(self, message: Message) -> None:
        handle = self._parts.kernel.shell_handlers[message["msg_type"]]
        try:
            self._in_callback = True
            self._parts.errands.run("a widget's callback", lambda: handle(None, None, message))
        finally:
            self._in_callback = False


def _supersedes(newer: Message, older: Message) -> bool:
    same_widget = newer["content"]["comm_id"] == older["content"]["comm_id"]
    return same_widget and is_update(newer) and is_update(older)
