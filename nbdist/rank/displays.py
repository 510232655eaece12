"""Passing a kernel's display messages on to the notebook."""

import json
import sys
from collections.abc import Callable
from typing import Any

from jupyter_client.jsonutil import json_default

from nbdist.protocol.frames import MAX_FRAME_BYTES
from nbdist.protocol.messages import Clear, Display
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.output_hooks import OutputHooks
from nbdist.rank.printing import PrintSender

_MAX_DISPLAY_BYTES = MAX_FRAME_BYTES // 2


class Displays:
    def __init__(
        self,
        link: AgentLink,
        prints: PrintSender,
        origin: Callable[[], int],
        output_hooks: OutputHooks,
    ) -> None:
        self._link, self._prints = link, prints
        self._origin, self._output_hooks = origin, output_hooks

    def publish(self, message: dict[str, Any]) -> None:
        if self._prints.forked or any(take(message) for take in self._output_hooks.messages):
            return
        if message["msg_type"] in ("display_data", "execute_result", "update_display_data"):
            self._prints.flush()
            self._display(message)
        elif message["msg_type"] == "clear_output":
            self._prints.flush()
            self._link.send(Clear(self._origin(), bool(message["content"]["wait"])))

    def _display(self, message: dict[str, Any]) -> None:
        text = json.dumps(message["content"], default=json_default)
        if (size := len(text)) > _MAX_DISPLAY_BYTES:
            print(
                f"[An output of {size // 2**20} MiB was not shown: the limit is "
                f"{_MAX_DISPLAY_BYTES // 2**20} MiB. {self._output_hooks.if_too_large}]",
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
