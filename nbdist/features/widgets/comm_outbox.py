"""Widgets' messages on their way from a rank to the browser."""

import json
import sys
import threading
from concurrent.futures import Future

from jupyter_client.jsonutil import json_default

from nbdist.features.widgets.messages import CommMessage
from nbdist.features.widgets.updates import Message, is_update, merge_updates
from nbdist.protocol.frames import MAX_FRAME_BYTES
from nbdist.rank.rank_host import RankHost

_FRAME_SECONDS = 0.05
_MAX_BYTES = MAX_FRAME_BYTES // 2


class CommOutbox:
    """Merges each widget's updates until the notebook has taken the last ones.

    So a tight loop cannot flood Jupyter, and nothing piles up while the laptop sleeps.
    """

    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._lock = threading.RLock()
        self._updates: dict[str, Message] = {}
        self._last_sent: Future[None] | None = None
        self._timer_set = False

    def put(self, message: Message) -> None:
        message["buffers"] = [bytes(buffer) for buffer in message["buffers"]]
        with self._lock:
            if message["msg_type"] == "comm_msg" and is_update(message):
                older = self._updates.get(comm_id := message["content"]["comm_id"])
                self._updates[comm_id] = merge_updates(older, message) if older else message
                self._set_timer()
                return
            if message["msg_type"] != "comm_open":
                self.flush()
            self._send(message)

    def flush(self) -> None:
        with self._lock:
            updates, self._updates = self._updates, {}
            for message in updates.values():
                self._send(message)

    def _set_timer(self) -> None:
        if not self._timer_set:
            self._host.later(_FRAME_SECONDS, self._on_timer)
            self._timer_set = True

    def _on_timer(self) -> None:
        with self._lock:
            if self._last_sent and not self._last_sent.done():
                self._last_sent.add_done_callback(lambda _: self._host.later(0, self._on_timer))
            else:
                self._timer_set = False
                self.flush()

    def _send(self, message: Message) -> None:
        cause = message["parent_header"]
        body = {
            "content": message["content"],
            "metadata": message["metadata"],
            "header": cause if cause.get("msg_type") == "comm_msg" else None,
        }
        text = json.dumps(body, default=json_default).encode()
        if (size := len(text) + sum(map(len, message["buffers"]))) > _MAX_BYTES:
            print(
                f"[A widget's message of {size // 2**20} MiB was not sent: "
                f"the limit is {_MAX_BYTES // 2**20} MiB.]",
                file=sys.stderr,
            )
            return
        relayed = CommMessage(message["msg_type"], text, message["buffers"])
        self._last_sent = self._host.call(relayed)
