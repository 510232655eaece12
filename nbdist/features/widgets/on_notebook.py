"""Stand-ins for the ranks' widgets: each comm is relayed under its own id."""

import json
import sys
from collections.abc import Callable
from typing import Any, Literal

import comm
from comm.base_comm import BaseComm
from jupyter_client.jsonutil import json_default

from nbdist.cluster.session import Session
from nbdist.errors import NbdistError
from nbdist.net.switchboard import Caller
from nbdist.notebook.jupyter_screen import NotebookScreen
from nbdist.protocol.habits import CommMessage

Kind = Literal["comm_msg", "comm_close"]


class _StandIn(BaseComm):
    """Makes the notebook's kernel accept the browser's messages for a rank's comm."""

    def __init__(self, rank: int, content: dict[str, Any], relay: Callable[..., None]) -> None:
        super().__init__(content["target_name"], comm_id=content["comm_id"], primary=False)
        self.rank, self._relay = rank, relay

    def publish_msg(self, *_: Any, **__: Any) -> None:
        """Only the rank speaks for it."""

    def handle_msg(self, msg: dict[str, Any]) -> None:
        self._relay(self, "comm_msg", msg)

    def handle_close(self, msg: dict[str, Any]) -> None:
        self._relay(self, "comm_close", msg)


class WidgetRelay:
    def __init__(self, session: Session, screen: NotebookScreen) -> None:
        self._session, self._hub, self._screen = session, session.hub, screen
        self._manager = comm.get_comm_manager()
        self._stand_ins: dict[str, _StandIn] = {}
        self._hub.board.on(CommMessage, self._from_rank)
        self._hub.on_death.append(lambda rank, _: self._close(rank))
        session.on_close.append(self._end)
        screen.shell.events.register("post_run_cell", self._prepare_for_reload)

    def _from_rank(self, relayed: CommMessage, caller: Caller) -> None:
        body = json.loads(relayed.json)
        content = body["content"]
        if relayed.kind == "comm_open":
            stand_in = _StandIn(caller.rank, content, self._from_browser)
            self._stand_ins[stand_in.comm_id] = stand_in
            self._manager.register_comm(stand_in)
            self._prepare_for_reload()
        # A widget from before the notebook's restart has no stand-in, and no view either.
        if content["comm_id"] in self._stand_ins:
            self._screen.send(
                relayed.kind, content, body["metadata"], relayed.buffers, body["header"]
            )
        if relayed.kind == "comm_close":
            self._forget(content["comm_id"])
        caller.reply()

    def _from_browser(self, stand_in: _StandIn, kind: Kind, message: dict[str, Any]) -> None:
        body = {part: message[part] for part in ("header", "content", "metadata")}
        text = json.dumps(body, default=json_default).encode()
        relayed = CommMessage(kind, text, [bytes(it) for it in message.get("buffers") or ()])
        if kind == "comm_close":
            self._forget(stand_in.comm_id)
        try:
            self._hub.send([stand_in.rank], relayed)
        except NbdistError:
            print(
                f"That is too large for a widget on rank {stand_in.rank}: use %dist_upload.",
                file=sys.stderr,
            )

    def _prepare_for_reload(self, _: object = None) -> None:
        # A reloaded page asks ipywidgets for all widgets at once, and would miss the ranks'.
        # When that is refused, it asks each comm. Importing ipywidgets undoes this, hence again.
        if self._stand_ins:
            self._manager.register_target("jupyter.widget.control", lambda it, _: it.close())

    def _close(self, rank: int | None) -> None:
        for comm_id, stand_in in reversed(list(self._stand_ins.items())):
            if rank in (None, stand_in.rank):
                self._screen.send("comm_close", {"comm_id": comm_id, "data": {}})
                self._forget(comm_id)

    def _forget(self, comm_id: str) -> None:
        self._stand_ins.pop(comm_id, None)
        self._manager.comms.pop(comm_id, None)

    def _end(self) -> None:
        self._close(None)
        self._screen.shell.events.unregister("post_run_cell", self._prepare_for_reload)
