"""Looking at every file of a shared folder, quickly enough to do so at each cell and barrier."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from nbdist.disk.copying import Pulse
from nbdist.disk.leaving_out import Rules, is_clutter, is_ignored, rules_in
from nbdist.disk.listing import MAX_FILES
from nbdist.disk.paths import portable
from nbdist.errors import NbdistError
from nbdist.features.share.databases import COMPANIONS, companions_of, journal_stamps
from nbdist.features.share.ledger import Stamp

_WINDOWS = sys.platform == "win32"
_RECENT_NS = 24 * 3600 * 10**9


def stamp_of(facts: os.stat_result) -> Stamp:
    """Its size and its time come first. On Windows, ctime is only the time of creation."""
    return facts.st_size, facts.st_mtime_ns, 0 if _WINDOWS else facts.st_ctime_ns


def stamp_at(folder: Path, path: str) -> Stamp | None:
    """None if there is no such file or, for a path that ends in a slash, no such folder."""
    try:
        facts = os.stat(folder / path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if path.endswith("/"):
        return () if stat.S_ISDIR(facts.st_mode) else None
    return stamp_of(facts) + journal_stamps(folder / path) if stat.S_ISREG(facts.st_mode) else None


def has_journal(stamp: Stamp | None) -> bool:
    """Whether it is of a database that is whole only with its journal."""
    return len(stamp or ()) > 4


@dataclass
class _Verdicts:
    """Of one folder's children. They hold while no .gitignore at or above it changes."""

    gitignores: tuple[Stamp | None, ...]
    rules: Rules
    shared: dict[str, bool] = field(default_factory=dict)


class Survey:
    def __init__(
        self, folder: Path, without: Collection[str], leave_out: Callable[[str, str], None]
    ) -> None:
        self._folder, self._leave_out = folder, leave_out
        self._without = {f"{path}/" for path in without}
        self._verdicts: dict[str, _Verdicts] = {}
        self._recent = time.time_ns() - _RECENT_NS

    def stamps(self, pulse: Pulse) -> dict[str, Stamp]:
        found: dict[str, Stamp] = {}
        self._visit("", _Verdicts((), []), found, pulse)
        return found

    def _visit(self, prefix: str, above: _Verdicts, found: dict[str, Stamp], pulse: Pulse) -> None:
        pulse()
        try:
            with os.scandir(self._folder / prefix) as listing:
                children = {child.name: child for child in listing}
            if prefix and "pyvenv.cfg" in children:
                return
            verdicts = self._verdicts_in(prefix, above, ".gitignore" in children)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            self._leave_out(prefix, f"It cannot be read ({error.strerror}).")
            return
        if prefix:
            found[prefix] = ()
        databases = {name.rpartition("-")[0] for name in children if name.endswith(COMPANIONS)}
        for name in databases & children.keys():
            for ending in companions_of(self._folder / prefix / name):
                children.pop(name + ending, None)
        for name, child in children.items():
            is_folder = child.is_dir(follow_symlinks=False)
            path = f"{prefix}{name}/" if is_folder else prefix + name
            if (shared := verdicts.shared.get(path)) is None:
                shared = verdicts.shared[path] = self._is_shared(name, path, verdicts.rules)
            if not shared:
                continue
            if child.is_file(follow_symlinks=False):
                try:
                    facts = child.stat()
                    if _WINDOWS and facts.st_mtime_ns > self._recent:
                        facts = os.stat(child.path)  # A listing lags behind a file that is open.
                except OSError:
                    continue
                found[path] = stamp_of(facts)
                if name in databases:
                    found[path] += journal_stamps(self._folder / path)
            elif is_folder and not (_WINDOWS and is_link(child.path)):
                self._visit(path, verdicts, found, pulse)
            else:
                self._visit_link(path, found)
        if len(found) > MAX_FILES:
            raise NbdistError(
                f"{self._folder} has too many files to share (the limit is {MAX_FILES:,}, reached "
                f"in {prefix or '.'}): list some in its .gitignore, or share a smaller folder."
            )

    def _verdicts_in(self, prefix: str, above: _Verdicts, has_gitignore: bool) -> _Verdicts:
        own = stamp_at(self._folder, f"{prefix}.gitignore") if has_gitignore else None
        known, gitignores = self._verdicts.get(prefix), (*above.gitignores, own)
        if known is None or known.gitignores != gitignores:
            rules = [*above.rules, *rules_in(self._folder, prefix)]
            known = self._verdicts[prefix] = _Verdicts(gitignores, rules)
        return known

    def _is_shared(self, name: str, path: str, rules: Rules) -> bool:
        if is_clutter(name) or path in self._without:
            return False
        if is_ignored(path, rules):
            self._leave_out(path, "A .gitignore lists it: share a folder by name to overrule that.")
            return False
        try:
            portable(name)
        except NbdistError as error:
            self._leave_out(path, str(error))
            return False
        return True

    def _visit_link(self, path: str, found: dict[str, Stamp]) -> None:
        place = Path(os.path.realpath(self._folder / path))
        with contextlib.suppress(OSError):
            if place.is_relative_to(self._folder) and (stamp := stamp_at(self._folder, path)):
                found[path] = stamp
                return
        self._leave_out(path, "Only files, folders and links to the share's own files are copied.")


def is_link(place: str | Path) -> bool:
    """A junction counts as one."""
    try:
        facts = os.lstat(place)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISLNK(facts.st_mode) or getattr(facts, "st_reparse_tag", 0) == 0xA0000003
