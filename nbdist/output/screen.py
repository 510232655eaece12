"""Where a cluster shows things. This one is a terminal; the notebook has its own."""

import getpass
import itertools
import sys
import time

from nbdist.output.cell_output import CellOutput
from nbdist.output.merge import Bundle

_PRINT_SECONDS = 0.2


def _print(text: str) -> None:
    if text:  # The stream is the user's program's, so it is not ours to reconfigure.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)


class Panel:
    """A place whose content can be replaced. A terminal prints each new content instead."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, bundle: Bundle) -> None:
        if bundle.text != self._shown:
            self._shown = bundle.text
            _print(bundle.text)


class Viewer:
    """Shows one cell's output as it comes. `note` says what the cell is waiting for."""

    def __init__(self, output: CellOutput) -> None:
        self._output = output
        self._seen: dict[int, int] = {}
        self._note = ""
        self._printed_at = time.monotonic()

    def refresh(self, note: str, now: bool = False) -> None:
        if now or time.monotonic() - self._printed_at > _PRINT_SECONDS:
            self._printed_at = time.monotonic()
            _print(self._output.take_new(self._seen, unfinished_too=now))
            if note != self._note:
                self._note = note
                _print(note)

    def finish(self, lingering: bool = False) -> None:
        _print(self._output.take_new(self._seen, unfinished_too=True))


class Screen:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def cell_number(self) -> int:
        """What to call the cell that is about to run."""
        return next(self._numbers)

    def has_variable(self, name: str) -> bool:
        return False

    def say(self, text: str) -> None:
        _print(text)

    def ask(self, prompt: str, password: bool) -> str:
        return getpass.getpass(prompt) if password else input(prompt)

    def panel(self) -> Panel:
        return Panel()

    def viewer(self, output: CellOutput) -> Viewer:
        return Viewer(output)
