"""Each rank's full output, in a bounded file on the notebook's machine."""

import contextlib
import os
import shutil
import time
from pathlib import Path

_FILE_BYTES = 32 * 2**20  # A full file becomes rank-N.log.1, replacing the one before.
_CLUSTERS_KEPT = 10
_IN_USE_SECONDS = 24 * 3600


class RankLogs:
    def __init__(self, root: Path) -> None:
        self._folder = root / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self._pending: dict[int, list[str]] = {}
        self._cells: dict[int, int] = {}
        with contextlib.suppress(OSError):
            for old in sorted(root.glob("????????-??????-????"))[:-_CLUSTERS_KEPT]:
                if all(
                    time.time() - log.stat().st_mtime > _IN_USE_SECONDS for log in old.iterdir()
                ):
                    shutil.rmtree(old)

    def path(self, rank: int) -> str:
        return str(self._folder / f"rank-{rank}.log")

    def write(self, rank: int, cell_number: int, text: str) -> None:
        pending = self._pending.setdefault(rank, [])
        if self._cells.get(rank) != cell_number:
            self._cells[rank] = cell_number
            pending.append(f"\n--- cell {cell_number}, {time.strftime('%H:%M:%S')} ---\n")
        pending.append(text)
        if len(pending) > 32:
            self.flush(rank)

    def flush(self, only: int | None = None) -> None:
        """Files are opened just for this: hundreds of ranks would run out of descriptors."""
        for rank in list(self._pending) if only is None else [only]:
            text = "".join(self._pending.pop(rank, ()))
            with contextlib.suppress(OSError):  # A full disk must not cost the cell its output.
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open(self.path(rank), "ab") as file:
                    file.write(text.encode())
                    full = file.tell() > _FILE_BYTES
                if full:
                    os.replace(self.path(rank), f"{self.path(rank)}.1")
