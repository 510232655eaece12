"""Widgets made on a rank: their state goes to the browser, and their callbacks run here."""

import json
import sys
import threading
from collections import deque

from nbdist.errors import NbdistError
from nbdist.features.widgets.comm_outbox import CommOutbox
from nbdist.features.widgets.messages import CommMessage
from nbdist.features.widgets.output_widget import Capture
from nbdist.features.widgets.updates import Message, is_update, merge_updates
from nbdist.net.dispatcher import Caller
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    _Widgets(host)


class _Widgets:
    def __init__(self, host: RankHost) -> None:
        self._host, self._shell = host, host.shell
        self._outbox = CommOutbox(host)
        self._capture: Capture | None = None
        self._made_in: dict[str, int] = {}  # Each comm's cell, where its callbacks print.
        self._inbox: deque[tuple[Message, Caller]] = deque()
        self._lock = threading.Lock()
        self._in_callback = False

        host.output_hooks.messages.append(self._take_comm_message)
        host.output_hooks.tracebacks.append(self._take_traceback)
        host.on(CommMessage, self._receive)
        self._shell.events.register("post_run_cell", lambda _: self._outbox.flush())

    def _take_comm_message(self, message: Message) -> bool:
        if message["msg_type"] == "comm_open":
            self._made_in[message["content"]["comm_id"]] = self._host.origin()
            if self._capture is None and "ipywidgets" in sys.modules:
                self._capture = Capture(self._host)
        elif message["msg_type"] == "comm_close":
            self._made_in.pop(message["content"]["comm_id"], None)
        elif message["msg_type"] != "comm_msg":
            return False
        self._outbox.put(message)
        return True

    def _take_traceback(self, error: BaseException, lines: list[str]) -> bool:
        if self._capture and self._capture.take_traceback(error, lines):
            return True
        if self._in_callback:  # No cell's end will report it.
            print("\n".join(lines), file=sys.stderr)
        return self._in_callback

    def _receive(self, relayed: CommMessage, caller: Caller) -> None:
        message = json.loads(relayed.json)
        message |= {"msg_type": relayed.kind, "buffers": [memoryview(it) for it in relayed.buffers]}
        with self._lock:
            # A dragged slider would otherwise queue a slow callback for every step.
            if self._inbox and _supersedes(message, self._inbox[-1][0]):
                self._inbox.append((merge_updates(self._inbox.pop()[0], message), caller))
                return
            self._inbox.append((message, caller))
        self._host.on_main(self._handle_next)

    async def _handle_next(self) -> None:
        with self._lock:
            message, caller = self._inbox.popleft()
        kernel, comm_id = self._host.kernel, message["content"]["comm_id"]
        try:
            if comm_id in self._made_in:
                self._host.enter_origin(self._made_in[comm_id])
                kernel.set_parent([], message)
                self._call_back(message)
        except NbdistError as error:
            print(error, file=sys.stderr)
        finally:
            if message["msg_type"] == "comm_close":
                self._made_in.pop(comm_id, None)
            self._outbox.flush()
            sys.stdout.flush()
            caller.reply()

    def _call_back(self, message: Message) -> None:
        handle = self._host.kernel.shell_handlers[message["msg_type"]]
        try:
            self._in_callback = True
            self._host.errands.run("a widget's callback", lambda: handle(None, None, message))
        finally:
            self._in_callback = False


def _supersedes(newer: Message, older: Message) -> bool:
    same_widget = newer["content"]["comm_id"] == older["content"]["comm_id"]
    return same_widget and is_update(newer) and is_update(older)
