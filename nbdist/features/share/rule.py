"""What a share copies, keeps and deletes. Pure.

Each version of a file has a vector clock, which tells a version that was made from another from one
that was made without knowing of it. Only the first kind may replace or delete, with two exceptions
that one disk has too: of files that ranks wrote whole in one cell the last stays, and a folder that
a rank removes takes along the older files that the rank never saw. A rename that may have
moved such a file out of the way cancels both exceptions.
"""

import posixpath
import unicodedata
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nbdist.disk.paths import is_code_or_settings

LAPTOP = "L"  # Begins the name of the laptop's copy.

Clock = dict[str, int]  # By copy: the latest of its changes that this version knows of.


class Version(Struct, array_like=True, frozen=True):
    path: str  # From the shared folder. A folder's ends in a slash.
    clock: Clock
    digest: bytes | None = None  # None once it is deleted. A folder's is empty.
    size: int = 0
    modified: int = 0  # In nanoseconds, on its writer's clock. 0 if it went with its folder.
    executable: bool = False
    cell: str = ""  # Set if a rank wrote it whole in that cell, without regard to what was there.
    elapsed: int = 0  # Since that cell began, which machines agree on though their clocks differ.
    moved: bool = False  # Of a `removal`: the folder was only renamed, so it takes no file along.


class Rename(Struct, array_like=True, frozen=True):
    """By a rank, since all ranks were last in step."""

    source: str  # A key. A folder's ends in a slash.
    target: str  # Empty if it is outside the share.
    copy: str


class Ruling(NamedTuple):
    version: Version  # What the copy is to hold, and to tell the others of.
    keep_both: bool = False  # What it held moves to another name first.
    undeletes: bool = False  # It had been deleted or renamed, while it changed elsewhere.


def key_of(path: str) -> str:
    """The name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", path).lower()


def folders_above(path: str) -> list[str]:
    """Outermost first, and with `path` itself if it is a folder's."""
    return [path[: end + 1] for end, letter in enumerate(path) if letter == "/"]


def removal(folder: str, copy: str, when: int, moved: bool) -> Version:
    """The news that a folder was removed with all it held. No file's name has a star.

    Its time is always on the clock of the copy that holds it. What outlives it takes up its clock.
    """
    path = f"{folder}*{copy}{'>' * moved}"
    return Version(path, {f"*{copy}": when}, modified=when, moved=moved)


def removed_folder(version: Version) -> str:
    """Empty unless it is a `removal`."""
    return version.path.rpartition("*")[0]


def renames_in_the_way(version: Version, renames: list[Rename]) -> list[Rename]:
    """Those that, on one disk, may have saved a file that this version would replace or remove."""
    if version.cell:
        names = {key := key_of(version.path), *folders_above(key)}
        return [it for it in renames if it.source in names]
    if version.moved or not (folder := key_of(removed_folder(version))):
        return []
    leaving = (it for it in renames if not it.target.startswith(folder))
    above = folders_above(folder)
    return [it for it in leaving if it.source.startswith(folder) or it.source in above]


def harmless(version: Version) -> Version:
    """It replaces and removes only what its writer knew of."""
    return replace(version, cell="", moved=bool(removed_folder(version)))


def in_order_of_deletion(deleted: list[Version]) -> list[Version]:
    """Removals come first, to mark what outlives them. Renamings come once their files are gone."""
    moves = [it for it in deleted if it.moved]

    def with_moves_in_mind(version: Version) -> Version:
        """Files that its remover never saw may have moved out of the folder before."""
        folder = removed_folder(version)
        earlier = (removed_folder(it) for it in moves if it.modified < version.modified)
        overlaps = folder and any(it.startswith(folder) or folder.startswith(it) for it in earlier)
        return replace(version, moved=True) if overlaps else version

    def place(version: Version) -> tuple[int, int]:
        if removed_folder(version):
            return 2 if version.moved else 0, version.modified
        return 3 if version.path.endswith("/") else 1, -len(version.path)

    return sorted(map(with_moves_in_mind, deleted), key=place)


def outlives(version: Version, removals: Clock) -> bool:
    known = all(version.clock.get(copy, 0) >= count for copy, count in removals.items())
    return known and version.digest is not None


def merged(*clocks: Clock) -> Clock:
    return {copy: max(it.get(copy, 0) for it in clocks) for clock in clocks for copy in clock}


def advanced(before: Version | None, copy: str, now: int) -> Clock:
    """The clock of a change that `copy` makes to what it held."""
    clock = before.clock if before else {}
    return {**clock, copy: max(clock.get(copy, 0) + 1, now)}


def rule_on(mine: Version | None, theirs: Version) -> Ruling | None:
    """What a copy does on hearing of another's version. None if that is no news."""
    if mine is None:
        return Ruling(theirs)
    ahead, behind = _knows_more(mine, theirs), _knows_more(theirs, mine)
    if behind and not ahead:
        return Ruling(theirs)
    if not behind and (ahead or mine.digest == theirs.digest):
        return None
    at_once = bool(mine.cell) and mine.cell == theirs.cell and not is_laptops_own(mine.path)
    winner = max(mine, theirs, key=lambda it: (it.elapsed if at_once else 0, _precedence(it)))
    if winner is mine and mine.digest != theirs.digest:
        return Ruling(mine)  # Only the copy that holds the loser can set it aside.
    undeletes = mine.digest is None and winner.digest is not None
    if undeletes and not mine.modified:
        return Ruling(theirs)  # As it is, so that its writer can still delete it with its folder.
    keep_both = mine.digest not in (None, theirs.digest) and not at_once
    return Ruling(replace(winner, clock=merged(mine.clock, theirs.clock)), keep_both, undeletes)


def name_aside(loser: Version, attempt: int = 0) -> str:
    """Made from its content, so that all copies which hold it choose the same."""
    folder, name = posixpath.split(loser.path)
    stem, suffix = posixpath.splitext(name)
    mark = (loser.digest or b"").hex()[:6] + (f"-{attempt}" if attempt else "")
    short = stem.encode()[:200].decode(errors="ignore")
    return posixpath.join(folder, f"{short}.conflict-{mark}{suffix}")


def is_laptops_own(path: str) -> bool:
    """Whether ranks may not write or delete it on the laptop."""
    folder, name = posixpath.split(path)
    if name == ".metadata":  # The index of a torch.distributed.checkpoint, and nobody's settings.
        return is_code_or_settings(posixpath.join(folder, ""))
    return is_code_or_settings(path) or name.lower().endswith((".pyw", ".pyd", ".so"))


def _knows_more(one: Version, other: Version) -> bool:
    return any(count > other.clock.get(copy, 0) for copy, count in one.clock.items())


def _precedence(version: Version) -> tuple[bool, int, bool, int, bytes, str]:
    """A change beats a deletion, the laptop's code beats a rank's, and content beats an empty file.

    Otherwise the later wins.
    """
    laptops = [count for copy, count in version.clock.items() if copy.startswith(LAPTOP)]
    authority = max(laptops, default=0) if is_laptops_own(version.path) else 0
    exists = version.digest is not None
    return (
        exists,
        authority,
        version.size > 0,
        version.modified,
        version.digest or b"",
        version.path,
    )
