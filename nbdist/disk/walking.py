"""Walking through a folder's files, without its clutter and what a .gitignore lists."""

import contextlib
import functools
import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nbdist.disk.copying import PARTIAL_SUFFIX
from nbdist.disk.paths import OUTBOX_FOLDER
from nbdist.errors import NbdistError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILES = 50_000
DISPOSABLE = {"__pycache__", ".DS_Store", "Icon\r"}  # The last holds a folder's icon in Finder.
_CLUTTER = {".git", ".ipynb_checkpoints", OUTBOX_FOLDER, *DISPOSABLE}

Rules = list[tuple[str, "GitIgnoreSpec"]]  # Each with the prefix of its folder, outermost first.


class FolderContents(NamedTuple):
    prefix: str  # Its path, with a slash at the end. Empty for the outermost.
    files: dict[str, os.DirEntry[str]]  # All but folders, by name.
    ignored: list[str]  # Names. A folder's ends in a slash.


class Walker:
    """`enters` is asked before each inner folder is read. One walker serves many walks."""

    def __init__(
        self, folder: Path, enters: Callable[[str], bool], on_error: Callable[[str, OSError], None]
    ) -> None:
        self._folder, self._enters, self._on_error = folder, enters, on_error
        # By folder: the .gitignore files that apply, and what they say of each name.
        self._verdicts: dict[str, tuple[Rules, dict[str, bool]]] = {}

    def walk(self, prefix: str = "") -> Iterator[FolderContents]:
        """Naming a folder overrules the rules that ignore it."""
        rules: Rules = []
        above = ""
        for name in prefix.split("/")[:-1]:
            rules += _rules_in(self._folder, above)
            above += f"{name}/"
            if _is_ignored(above, rules):
                rules = []
        return self._walk(prefix, rules, is_named=True)

    def _walk(self, prefix: str, rules: Rules, is_named: bool = False) -> Iterator[FolderContents]:
        try:
            with os.scandir(self._folder / prefix) as listing:
                children = {child.name: child for child in listing}
            if "pyvenv.cfg" in children and not is_named:
                return
            if ".gitignore" in children:
                rules = [*rules, *_rules_in(self._folder, prefix)]
        except OSError as error:
            self._on_error(prefix, error)
            return
        if prefix not in self._verdicts or self._verdicts[prefix][0] != rules:
            self._verdicts[prefix] = rules, {}
        verdicts, contents, folders = self._verdicts[prefix][1], FolderContents(prefix, {}, []), []
        for name in sorted(children):
            child = children[name]
            is_folder = os.path.isdir(child) if child.is_symlink() else child.is_dir()
            shown = f"{name}/" if is_folder else name
            if (is_left_out := verdicts.get(shown)) is None:
                is_left_out = is_clutter(name) or _is_ignored(prefix + shown, rules)
                verdicts[shown] = is_left_out
            if is_left_out:
                if not (is_clutter(name) or (is_folder and is_environment(child.path))):
                    contents.ignored.append(shown)
            elif is_folder:
                folders.append(prefix + shown)
            else:
                contents.files[name] = child
        yield contents
        for path in filter(self._enters, folders):
            yield from self._walk(path, rules)


def is_clutter(name: str) -> bool:
    # On drives that are not its own, a Mac keeps the attributes of `x` in `._x`.
    return name in _CLUTTER or name.startswith("._") or name.endswith(PARTIAL_SUFFIX)


def is_environment(folder: str | Path) -> bool:
    return os.path.exists(os.path.join(folder, "pyvenv.cfg"))


def _rules_in(folder: Path, prefix: str) -> Rules:
    file = folder / prefix / ".gitignore"
    if not file.is_file():
        return []
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:  # UTF-16 is full of NULs.
        raise NbdistError(f"{prefix}.gitignore is not UTF-8 text: save it as UTF-8.")
    return [(prefix, _parse(text))]


@functools.lru_cache(256)
def _parse(gitignore: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # It would slow every start.

    valid = []
    for line in unicodedata.normalize("NFC", gitignore).split("\n"):
        with contextlib.suppress(ValueError):  # Git passes over a malformed pattern.
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return GitIgnoreSpec.from_lines(valid)


def _is_ignored(path: str, rules: Rules) -> bool:
    for prefix, spec in reversed(rules):
        verdict = spec.check_file(unicodedata.normalize("NFC", path[len(prefix) :])).include
        if verdict is not None:
            return verdict
    return False
