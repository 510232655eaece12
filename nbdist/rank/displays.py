"""Passing a kernel's display messages on to the notebook."""

import json
import sys
from collections.abc import Callable
from typing import Any

from jupyter_client.jsonutil import json_default

from nbdist.protocol.frames import MAX_FRAME_BYTES
from nbdist.protocol.messages import Clear, Display
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.diversions import Diversions
from nbdist.rank.printing import Outlet

_MAX_DISPLAY_BYTES = MAX_FRAME_BYTES // 2


class Displays:
    def __init__(
        self, link: AgentLink, outlet: Outlet, origin: Callable[[], int], diversions: Diversions
    ) -> None:
        self._link, self._outlet = link, outlet
        self._origin, self._diversions = origin, diversions

    def publish(self, message: dict[str, Any]) -> None:
        if self._outlet.forked or any(take(message) for take in self._diversions.messages):
            return
        if message["msg_type"] in ("display_data", "execute_result", "update_display_data"):
            self._outlet.flush()
            self._display(message)
        elif message["msg_type"] == "clear_output":
            self._outlet.flush()
            self._clear(message)

    def _clear(self, message: dict[str, Any]) -> None:
        self._link.send(Clear(self._origin(), bool(message["content"]["wait"])))

    def _display(self, message: dict[str, Any]) -> None:
        text = json.dumps(message["content"], default=json_default)
        if (size := len(text)) > _MAX_DISPLAY_BYTES:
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
