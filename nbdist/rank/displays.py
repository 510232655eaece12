"""Passing a kernel's display messages on to the notebook."""

import json
import sys
from collections.abc import Callable
from typing import Any

from jupyter_client.jsonutil import json_default

from nbdist.net.switchboard import sendable
from nbdist.protocol.frames import MAX_FRAME_BYTES
from nbdist.protocol.messages import Clear, Display
from nbdist.rank.agent_link import Link
from nbdist.rank.printing import Outlet

_MAX_DISPLAY_BYTES = MAX_FRAME_BYTES // 2


class Displays:
    def __init__(self, link: Link, outlet: Outlet, origin: Callable[[], int]) -> None:
        self._link, self._outlet, self._origin = link, outlet, origin
        # Offered each message first. Returns True if an Output widget has taken it.
        self.divert: Callable[[dict[str, Any]], bool] = lambda message: False
        self.handlers: dict[str, Callable[[dict[str, Any]], None]] = {
            "display_data": self._display,
            "execute_result": self._display,
            "update_display_data": self._display,
            "clear_output": self._clear,
        }

    def publish(self, message: dict[str, Any]) -> None:
        if self._outlet.forked or self.divert(message):
            return
        if handler := self.handlers.get(message["msg_type"]):
            if not message["msg_type"].startswith("comm_"):  # Those have no place among the text.
                self._outlet.flush()
            handler(message)

    def _clear(self, message: dict[str, Any]) -> None:
        self._link.send(Clear(self._origin(), bool(message["content"]["wait"])))

    def _display(self, message: dict[str, Any]) -> None:
        text = sendable(json.dumps(message["content"], default=json_default, ensure_ascii=False))
        if (size := len(text.encode())) > _MAX_DISPLAY_BYTES:
            print(
                f"[An output of {size // 2**20} MiB was not shown: the limit is "
                f"{_MAX_DISPLAY_BYTES // 2**20} MiB. Fetch the value with %dist_pull.]",
                file=sys.stderr,
            )
            return
        content = json.loads(text, strict=False)
        self._link.send(
            Display(
                self._origin(),
                content["data"],
                content.get("metadata") or {},
                str((content.get("transient") or {}).get("display_id", "")),
                message["msg_type"] == "update_display_data",
            )
        )
