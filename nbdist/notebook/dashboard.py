"""`%dist_status --live`: a row for each rank that keeps itself up to date."""

import contextvars
import threading
from typing import Any
from weakref import WeakKeyDictionary

import ipywidgets as widgets

from nbdist.api import NotebookCluster
from nbdist.cluster import status
from nbdist.errors import NbdistError
from nbdist.frontend.jupyter_screen import WIDGET_VIEW, NotebookScreen
from nbdist.frontend.widget_fallback import fallback_for
from nbdist.notebook import dashboard_rows as rows
from nbdist.notebook.state import Notebook
from nbdist.output.merge import Bundle
from nbdist.output.screen import Panel

_REFRESH_SECONDS = 1.0
_DOUBLE_CLICK_SECONDS = 0.6
_CONFIRM_SECONDS = 5.0
_RESTART, _PAUSE, _CONFIRM, _RESTARTING = "Restart", "…", "Lose variables?", "Restarting…"

_latest: WeakKeyDictionary[Notebook, "_Dashboard"] = WeakKeyDictionary()


def show(notebook: Notebook, stacks: bool) -> None:
    cluster, panel = notebook.api, notebook.screen.panel()
    statuses = cluster.status(stacks)
    cluster.host.say_notices()
    if not isinstance(notebook.screen, NotebookScreen):
        panel.show(status.render(statuses, "This table is not live: that needs a notebook."))
        return
    if older := _latest.get(notebook):
        older.end("A newer dashboard took over.")
    _latest[notebook] = _Dashboard(cluster, panel, statuses, stacks)


class _Dashboard:
    def __init__(
        self,
        cluster: NotebookCluster,
        panel: Panel,
        statuses: list[status.RankStatus],
        stacks: bool,
    ) -> None:
        self._cluster, self._panel, self._stacks = cluster, panel, stacks
        self._statuses = statuses
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._problem = ""
        self._copy, self._copied = cluster.host.screen.panel(), list[str]()
        self._lines = [widgets.HTML() for _ in range(len(statuses) + 1)]
        self._footer = widgets.HTML()
        cells = [self._lines[0], widgets.HTML()]
        for rank, line in enumerate(self._lines[1:]):
            tip = f"Give rank {rank} a fresh kernel. The other ranks keep their variables."
            button = widgets.Button(description=_RESTART, tooltip=tip, layout={"width": "auto"})
            button.on_click(lambda button, rank=rank: self._on_click(button, rank))
            cells += line, button
        layout = {"grid_template_columns": "minmax(0, 1fr) 10em", "align_items": "center"}
        grid = widgets.GridBox(cells, layout=layout)
        box = widgets.VBox([grid, self._footer], layout={"max_width": "80em"})
        self._widgets = [box, grid, self._footer, *cells]

        # The plain table rides along, for whatever cannot show widgets.
        panel.show(Bundle(status.render(statuses).data | {WIDGET_VIEW: box.get_view_spec()}, {}))
        self._draw(statuses)
        cluster.host.on_close(self.end, "The cluster has since been shut down.")
        # In this cell's context, or a reloading page could take an update for a whole state.
        run = contextvars.copy_context().run
        threading.Thread(None, run, "nbdist-dashboard", [self._refresh], daemon=True).start()

    def end(self, why: str) -> None:
        """Leave the last reading behind as a plain table."""
        with self._lock:
            if self._ended.is_set():
                return
            self._ended.set()
        self._panel.show(status.render(self._statuses, why))
        self._copy.show(Bundle({}, {}))
        for widget in self._widgets:
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()

    def _refresh(self) -> None:
        while not self._ended.wait(_REFRESH_SECONDS):
            try:
                statuses = self._cluster.status(self._stacks)
                if len(statuses) != len(self._statuses):
                    self.end("The cluster's size has since changed: run %dist_status --live again.")
                self._draw(statuses)
            except NbdistError:  # Shut down meanwhile.
                return

    def _draw(self, statuses: list[status.RankStatus]) -> None:
        with self._lock:
            if not self._ended.is_set():
                self._statuses = statuses
                for line, html in zip(self._lines, rows.lines(statuses), strict=True):
                    line.value = html
                self._footer.value = rows.footer(statuses, self._problem)
                # Not at every reading, or the notebook would never count as saved.
                if (states := [it.state for it in statuses]) != self._copied:
                    self._copied = states
                    self._copy.show(fallback_for(status.render(statuses), "%dist_status --live"))

    def _on_click(self, button: Any, rank: int) -> None:
        if button.description == _RESTART:
            button.description = _PAUSE  # The second half of a double click is no answer.
            self._cluster.host.later(_DOUBLE_CLICK_SECONDS, lambda: self._ask(button))
        elif button.description == _CONFIRM:
            button.description, button.button_style, button.disabled = _RESTARTING, "", True
            threading.Thread(target=self._restart, args=(button, rank), daemon=True).start()

    def _ask(self, button: Any) -> None:
        button.description, button.button_style = _CONFIRM, "danger"
        self._cluster.host.later(_CONFIRM_SECONDS, lambda: _withdraw_question(button))

    def _restart(self, button: Any, rank: int) -> None:
        self._problem = ""
        try:
            self._cluster.session.restart(rank)
        except NbdistError as error:
            self._problem = str(error)
        finally:
            button.description, button.disabled = _RESTART, False


def _withdraw_question(button: Any) -> None:
    if button.description == _CONFIRM:
        button.description, button.button_style = _RESTART, ""
