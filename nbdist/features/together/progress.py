"""One progress bar for a pass, with all ranks' batches. The rank that leads draws it."""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.wording import format_duration, progress_line

_QUIET_SECONDS = 1
_REDRAW_SECONDS = 0.5


def take_over_tqdm(caller: FrameType) -> Any:
    """The tqdm that asks for the batches, if any. It would count one rank's, so it is wiped."""
    tqdm = sys.modules.get("tqdm")
    if tqdm is None or caller.f_code.co_name != "__iter__":
        return None
    bar = caller.f_locals.get("self")
    if not isinstance(bar, tqdm.tqdm) or bar.disable:
        return None
    total, leave = bar.total, bar.leave
    bar.total, bar.leave = None, False  # Short of its total, a notebook's bar stays, in red.
    bar.close()
    bar.total, bar.leave = total, leave
    return bar


class ProgressBar:
    def __init__(self, total: int | None, leads: Callable[[], bool], tqdm: Any) -> None:
        self._total, self._leads, self._tqdm = total, leads, tqdm
        self._began = time.perf_counter()
        self._due = self._began + (_QUIET_SECONDS if tqdm is None else 0)
        self._width = 0

    def update(self, done: int) -> None:
        if time.perf_counter() >= self._due:
            self._due = time.perf_counter() + _REDRAW_SECONDS
            if self._leads():
                self._draw(self._line(done))

    def close(self, done: int) -> None:
        """The closing line takes its place, unless it holds figures of the user's."""
        if self._width:
            stays = self._tqdm is not None and self._tqdm.leave and self._tqdm.postfix
            self._draw(self._line(done) if stays else "", end="\n")

    def _line(self, done: int) -> str:
        title = getattr(self._tqdm, "desc", "").rstrip(": ") or "nbdist.together"
        parts = [f"{title}: {done:,} batches"]
        if self._total is not None:
            parts = [progress_line(title, done, self._total, "{:,} batches".format)]
        if self._total and 0 < done < self._total:
            left = (time.perf_counter() - self._began) * (self._total - done) / done
            parts.append(f"{format_duration(max(round(left), 1))} left")
        if postfix := getattr(self._tqdm, "postfix", None):
            parts.append(str(postfix))
        return ", ".join(parts)

    def _draw(self, line: str, end: str = "") -> None:
        print(f"\r{line:{self._width or 1}}", end=end, file=sys.stderr, flush=True)
        self._width = len(line)
