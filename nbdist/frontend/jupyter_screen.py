"""A cluster's screen in Jupyter: displays that are replaced in place, and plain text when saved."""

import re
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from IPython.core.interactiveshell import InteractiveShell

from nbdist.frontend.late_output import as_one
from nbdist.group.held_interrupts import held_interrupts
from nbdist.output.cell_output import CellOutput
from nbdist.output.merge import Bundle
from nbdist.output.screen import Panel, Screen, Viewer

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

_FIRST_FRAME_SECONDS = 0.015  # A quick cell then needs only its final frame.
_FRAME_SECONDS = 0.1
_BYTES_PER_SECOND = 400_000
_LIVE_HEAD_LINES, _LIVE_TAIL_LINES = 50, 250
_ONE_MAGIC = re.compile(
    r"%%(distributed|rank)\b(?s:.*)|%(distributed|debug|dist_run|dist_wait|dist_output)\b.*"
)
_EMPTY = Bundle({}, {})


class ShellScreen(Screen):
    """IPython in a terminal."""

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__()
        self.shell = shell
        self._number = shell.execution_count

    def listeners(self) -> dict[str, Callable[..., None]]:
        """For IPython's events."""
        return {"post_run_cell": self._note_number}

    def _note_number(self, _: object = None) -> None:
        # Between cells is the one time at which every IPython release agrees on the count.
        self._number = self.shell.execution_count

    def cell_number(self) -> int:
        return self._number

    def has_variable(self, name: str) -> bool:
        return name in self.shell.user_ns and name not in self.shell.user_ns_hidden


class NotebookScreen(ShellScreen):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._kernel: Any = shell.kernel  # type: ignore[attr-defined]
        self._request = self._kernel.get_parent("shell")
        self._drawn_late: WeakSet[_Viewer] = WeakSet()
        self._viewers: list[_Viewer] = []  # Those of the running cell.
        self._shows_only_viewers = False
        self._has_asked = False

    def listeners(self) -> dict[str, Callable[..., None]]:
        return {"pre_run_cell": self._on_cell, "post_run_cell": self._after_cell}

    def panel(self) -> Panel:
        self._shows_only_viewers = False
        return _Panel(self)

    def viewer(self, output: CellOutput) -> Viewer:
        self._viewers.append(_Viewer(self, output))
        return self._viewers[-1]

    def say(self, text: str) -> None:
        self._shows_only_viewers = False
        super().say(text)

    def ask(self, prompt: str, password: bool) -> str:
        answer = super().ask(prompt, password)
        self._has_asked = True
        # Jupyter leaves each prompt below the ranks' output, so a debugger's latest words would
        # drift ever further from the box that is typed in.
        if self._viewers:
            self._viewers[-1].move_to_end()
        return answer

    def publish(self, bundle: Bundle, display_id: str, update: bool) -> None:
        transient = {"display_id": display_id}
        if threading.current_thread() is threading.main_thread():
            self.shell.display_pub.publish(*bundle, transient=transient, update=update)
            return
        # Clients listen only to the request that they sent last; the id finds the older cell.
        content = {"data": bundle.data, "metadata": bundle.metadata, "transient": transient}
        self.send("update_display_data" if update else "display_data", content)

    def send(
        self,
        kind: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        buffers: list[bytes] | None = None,
        cause: dict[str, Any] | None = None,
    ) -> None:
        """A Jupyter message to the browser. Safe from any thread, and never blocks."""
        self._kernel.session.send(
            self._kernel.iopub_socket,
            kind,
            content,
            parent=cause or self._request,
            metadata=metadata,
            buffers=buffers,
        )

    def note_late(self, viewer: "_Viewer") -> None:
        self._drawn_late.add(viewer)

    def _on_cell(self, info: Any) -> None:
        self._viewers = []
        self._shows_only_viewers = self._has_asked = False
        if not info.store_history:  # An editor's own request, whose output nobody will see.
            return
        self._request = self._kernel.get_parent("shell")
        self._shows_only_viewers = bool(_ONE_MAGIC.fullmatch(info.raw_cell.strip()))
        # Between cells, a client such as nbclient was not listening at all.
        for viewer in list(self._drawn_late):
            self._drawn_late.discard(viewer)
            viewer.draw_late(again=True)

    def _after_cell(self, result: Any) -> None:
        """Clears Jupyter's copies of the prompts, which the ranks' output has too.

        Never sooner: a prompt has a socket of its own, and can overtake a clearing. That would
        then remove the box, and leave the kernel waiting for an answer that nobody can type.
        """
        self._note_number()
        went_well = result is not None and result.success  # Or a traceback would be cleared.
        if self._has_asked and self._shows_only_viewers and self._viewers and went_well:
            self.shell.display_pub.clear_output(wait=True)
            for viewer in self._viewers:
                viewer.move_to_end()


class _Panel(Panel):
    def __init__(self, screen: NotebookScreen) -> None:
        self.bundle: Bundle | None = None
        self._screen = screen
        self._id = secrets.token_hex(8)

    def show(self, bundle: Bundle, again: bool = False) -> int:  # type: ignore[override]
        """Returns about how many bytes that sent."""
        if bundle == self.bundle and not again:
            return 0
        with held_interrupts:  # A Stop between the two would have it displayed twice.
            self._screen.publish(bundle, self._id, update=self.bundle is not None)
            self.bundle = bundle
        return sum(len(str(value)) for value in bundle.data.values())


class _Viewer(Viewer):
    """Jupyter can only add displays or replace them, so the output is dealt out over a row."""

    def __init__(self, screen: NotebookScreen, output: CellOutput) -> None:
        self._screen, self._output = screen, output
        self._panels: list[_Panel] = []
        self._drawn = (0, "")
        self._figure_at: int | None = None
        self._next_frame = time.monotonic() + _FIRST_FRAME_SECONDS
        self._late_lock = threading.Lock()
        self._late_pending = False

    def refresh(self, note: str, now: bool = False) -> None:
        started, state = time.monotonic(), (self._output.version, note)
        if state == self._drawn or (started < self._next_frame and not now):
            return
        self._drawn = state
        bundles = [_shortened(bundle) for bundle in self._bundles()]
        if note and bundles and bundles[-1].is_text:
            note = f"{bundles.pop().text}\n{note}"
        sent = self._draw([*bundles, Bundle.of_text(note)] if note else bundles)
        # Large frames come less often, so traffic and drawing time stay bounded.
        spent = time.monotonic() - started
        pause = max(_FRAME_SECONDS, min(2, sent / _BYTES_PER_SECOND), 4 * spent)
        self._next_frame = started + pause

    def finish(self, lingering: bool = False) -> None:
        self._output.listeners.append(self._schedule_late)
        with self._late_lock:
            bundles = self._bundles()
            # A widget's callbacks may print, too.
            lingering = lingering or any(WIDGET_VIEW in bundle.data for bundle in bundles)
            if lingering and not (bundles and bundles[-1].is_text):
                bundles.append(_EMPTY)  # A finished cell can gain no display, so keep one ready.
            self._draw(bundles)

    def draw_late(self, again: bool = False) -> None:
        with self._late_lock:
            self._late_pending = False
            if not self._panels:
                return
            last = len(self._panels) - 1
            bundles = self._bundles()
            if len(bundles) > last + 1:
                bundles[last:] = [as_one([it for it in bundles[last:] if it.data])]
            self._draw(bundles, again)
        if not again:
            self._screen.note_late(self)

    def move_to_end(self) -> None:
        """Empties its displays, and shows the same in new ones."""
        with self._late_lock, held_interrupts:
            shown = [panel.bundle or _EMPTY for panel in self._panels]
            self._draw([])
            self._panels = []
            self._draw(shown)

    def _bundles(self) -> list[Bundle]:
        """The plot goes below the displays that exist when it is first drawn, and stays there."""
        merged, figure = self._output.merged(), self._output.figure()
        if figure is None:
            return merged
        if self._figure_at is None:
            self._figure_at = len(self._panels)
        above, below = merged[: self._figure_at], merged[self._figure_at :]
        if below and not below[0].is_text:  # Its label goes with it.
            text, _, label = above.pop().text.rpartition("\n")
            above.append(Bundle.of_text(text) if text else _EMPTY)
            below.insert(0, Bundle.of_text(label))
        return [*above, *[_EMPTY] * (self._figure_at - len(above)), figure, *below]

    def _schedule_late(self) -> None:
        if not self._late_pending:
            self._late_pending = True
            timer = threading.Timer(2 * _FRAME_SECONDS, self.draw_late)
            timer.daemon = True
            timer.start()

    def _draw(self, bundles: list[Bundle], again: bool = False) -> int:
        self._panels += [_Panel(self._screen) for _ in bundles[len(self._panels) :]]
        padded = bundles + [_EMPTY] * (len(self._panels) - len(bundles))
        return sum(panel.show(it, again) for panel, it in zip(self._panels, padded, strict=True))


def _shortened(bundle: Bundle) -> Bundle:
    lines = bundle.text.split("\n") if bundle.is_text else []
    hidden = len(lines) - _LIVE_HEAD_LINES - _LIVE_TAIL_LINES
    if hidden <= 0:
        return bundle
    gap = f"… {hidden:,} more lines appear here when the cell ends"
    return Bundle.of_text("\n".join([*lines[:_LIVE_HEAD_LINES], gap, *lines[-_LIVE_TAIL_LINES:]]))


def screen_for(shell: InteractiveShell) -> ShellScreen:
    return NotebookScreen(shell) if hasattr(shell, "kernel") else ShellScreen(shell)
