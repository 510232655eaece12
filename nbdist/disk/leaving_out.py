"""What stays behind when a folder is copied: clutter, and what a .gitignore lists."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nbdist.disk.copying import PARTIAL_SUFFIX
from nbdist.disk.paths import OUTBOX_FOLDER
from nbdist.errors import NbdistError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

DISPOSABLE = {"__pycache__", ".DS_Store", "Icon\r"}  # The last holds a folder's icon in Finder.
_CLUTTER = {".git", ".ipynb_checkpoints", OUTBOX_FOLDER, *DISPOSABLE}

Rules = list[tuple[str, "GitIgnoreSpec"]]  # Each with the prefix of its folder, outermost first.


def is_clutter(name: str) -> bool:
    # On drives that are not its own, a Mac keeps the attributes of `x` in `._x`.
    return name in _CLUTTER or name.startswith("._") or name.endswith(PARTIAL_SUFFIX)


def is_environment(folder: str | Path) -> bool:
    return os.path.exists(os.path.join(folder, "pyvenv.cfg"))


def rules_in(folder: Path, prefix: str) -> Rules:
    file = folder / prefix / ".gitignore"
    if not file.is_file():
        return []
    from pathspec import GitIgnoreSpec  # It would slow every start.

    def valid(lines: list[str]) -> Iterator[str]:
        """Git passes over a malformed pattern, where pathspec raises."""
        for line in lines:
            try:
                GitIgnoreSpec.from_lines([line])
            except ValueError:
                continue
            yield line

    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:  # UTF-16 is full of NULs.
        raise NbdistError(f"{prefix}.gitignore is not UTF-8 text: save it as UTF-8.")
    lines = unicodedata.normalize("NFC", text).split("\n")
    return [(prefix, GitIgnoreSpec.from_lines(valid(lines)))]


def is_ignored(path: str, rules: Rules) -> bool:
    for prefix, spec in reversed(rules):
        verdict = spec.check_file(unicodedata.normalize("NFC", path[len(prefix) :])).include
        if verdict is not None:
            return verdict
    return False
