"""Stand-ins for the ranks' widgets: each comm is relayed under its own id."""

import json
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Literal

import comm
from comm.base_comm import BaseComm
from IPython.display import publish_display_data
from jupyter_client.jsonutil import json_default

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.roster_events import RankEnded, Resized
from nbdist.errors import NbdistError
from nbdist.features.widgets.messages import CommMessage
from nbdist.features.widgets.updates import Message, merge_updates
from nbdist.frontend.jupyter_screen import NotebookScreen
from nbdist.frontend.notebook_host import NotebookHost
from nbdist.net.dispatcher import Caller
from nbdist.output.cell_output import CellOutput

Kind = Literal["comm_msg", "comm_close"]

_CALLBACK_SECONDS = 2


class _StandIn(BaseComm):
    """Makes the notebook's kernel accept the browser's messages for a rank's comm."""

    def __init__(self, rank: int, content: dict[str, Any], relay: Callable[..., None]) -> None:
        super().__init__(content["target_name"], comm_id=content["comm_id"], primary=False)
        self.rank, self._relay = rank, relay
        self.output: CellOutput | None = None  # Its cell's, where its callbacks print.
        self.page_was_reloaded = False
        self.state: Message | None = None  # As one update. Only ipywidgets' comms have any.
        self._lock = threading.Lock()  # The rank and the browser are heard on different threads.

    def note_state(self, content: dict[str, Any], buffers: list[bytes]) -> None:
        data = content.get("data")
        if self.target_name == "jupyter.widget" and isinstance(data, dict) and "state" in data:
            update = {
                "content": content | {"data": data | {"method": "update"}},
                "buffers": buffers,
            }
            with self._lock:
                self.state = merge_updates(self.state, update) if self.state else update

    def publish_msg(self, *_: Any, **__: Any) -> None:
        """Only the rank speaks for it."""

    def handle_msg(self, msg: dict[str, Any]) -> None:
        self._relay(self, "comm_msg", msg)

    def handle_close(self, msg: dict[str, Any]) -> None:
        self._relay(self, "comm_close", msg)


def install(host: NotebookHost) -> None:
    if isinstance(screen := host.screen, NotebookScreen):
        host.on_cluster(lambda cluster: _CommProxy(cluster, screen))
        host.on_event("post_run_cell", _prepare_for_reload)


def _prepare_for_reload(_: object = None) -> None:
    # A reloaded page asks ipywidgets for all widgets at once, and would miss the ranks'.
    # When that is refused, it asks each comm. Importing ipywidgets undoes this, hence again.
    manager = comm.get_comm_manager()
    if any(isinstance(it, _StandIn) for it in reversed(list(manager.comms.values()))):
        manager.register_target("jupyter.widget.control", lambda it, _: it.close())


class _CommProxy:
    def __init__(self, cluster: ClusterHost, screen: NotebookScreen) -> None:
        self._cluster, self._screen = cluster, screen
        self._manager = comm.get_comm_manager()
        self._stand_ins: dict[str, _StandIn] = {}
        cluster.on(CommMessage, self._from_rank)
        cluster.listen(RankEnded, lambda loss: self._close(loss.rank))
        cluster.listen(Resized, self._renumber)
        cluster.on_close(self._close, None)

    def _from_rank(self, relayed: CommMessage, caller: Caller) -> None:
        body = json.loads(relayed.json)
        content = body["content"]
        if relayed.kind == "comm_open":
            stand_in = _StandIn(caller.rank, content, self._from_browser)
            if run := self._cluster.run_on(caller.rank):
                stand_in.output = run.output
            self._stand_ins[stand_in.comm_id] = stand_in
            self._manager.register_comm(stand_in)
            _prepare_for_reload()
        # A widget from before the notebook's restart has no stand-in, and no view either.
        if known := self._stand_ins.get(content["comm_id"]):
            known.note_state(content, relayed.buffers)
            self._screen.send(
                relayed.kind, content, body["metadata"], relayed.buffers, body["header"]
            )
        if relayed.kind == "comm_close":
            self._forget(content["comm_id"])
        caller.reply()

    def _from_browser(self, stand_in: _StandIn, kind: Kind, message: dict[str, Any]) -> None:
        is_reload = message["content"].get("data", {}).get("method") == "request_state"
        stand_in.page_was_reloaded |= is_reload
        if is_reload and (state := stand_in.state):
            # The page shows no widget until all have answered, and this one's rank may be busy.
            content = {"comm_id": stand_in.comm_id, "data": state["content"]["data"]}
            self._screen.send("comm_msg", content, None, state["buffers"], message["header"])
            return
        body = {part: message[part] for part in ("header", "content", "metadata")}
        text = json.dumps(body, default=json_default).encode()
        relayed = CommMessage(kind, text, [bytes(it) for it in message.get("buffers") or ()])
        if kind == "comm_close":
            self._forget(stand_in.comm_id)
        stand_in.note_state(message["content"], relayed.buffers)
        is_free = self._cluster.membership.state(stand_in.rank) == "idle"
        try:
            if stand_in.page_was_reloaded and stand_in.output and is_free:
                self._relay_and_show(stand_in.rank, relayed, stand_in.output)
            else:
                self._cluster.messenger.send([stand_in.rank], relayed)
        except NbdistError:
            print(
                f"That is too large for a widget on rank {stand_in.rank}: use %dist_upload.",
                file=sys.stderr,
            )

    def _relay_and_show(self, rank: int, relayed: CommMessage, output: CellOutput) -> None:
        """A reloaded page updates no older display, but hears the replies to its own message."""
        seen = output.position()
        answer = self._cluster.messenger.call([rank], relayed)[rank]
        wait([answer], _CALLBACK_SECONDS)
        answer.cancel()
        for bundle in output.take_new_bundles(seen, unfinished_too=True):
            if bundle.is_text:
                print(bundle.text, flush=True)
            else:
                publish_display_data(*bundle)

    def _renumber(self, change: Resized) -> None:
        for stand_in in self._stand_ins.values():
            stand_in.rank = change.numbers[stand_in.rank]

    def _close(self, rank: int | None) -> None:
        for comm_id, stand_in in reversed(list(self._stand_ins.items())):
            if rank in (None, stand_in.rank):
                self._screen.send("comm_close", {"comm_id": comm_id, "data": {}})
                self._forget(comm_id)

    def _forget(self, comm_id: str) -> None:
        self._stand_ins.pop(comm_id, None)
        self._manager.comms.pop(comm_id, None)
