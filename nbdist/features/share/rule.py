"""What a share copies, keeps and deletes. Pure.

Each version of a file has a vector clock, which tells a version that was made from another from one
that was made without knowing of it. Only the first kind may replace or delete.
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
    modified: int = 0  # In nanoseconds, on its writer's clock.
    executable: bool = False


class Ruling(NamedTuple):
    version: Version  # What the copy is to hold, and to tell the others of.
    keep_both: bool = False  # What it held moves to another name first.


def key_of(path: str) -> str:
    """The name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", path).lower()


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
    winner = max(mine, theirs, key=_precedence)
    if winner is mine and mine.digest != theirs.digest:
        return Ruling(mine)  # Only the copy that holds the loser can set it aside.
    copies = mine.clock | theirs.clock
    clock = {it: max(mine.clock.get(it, 0), theirs.clock.get(it, 0)) for it in copies}
    return Ruling(replace(winner, clock=clock), mine.digest not in (None, theirs.digest))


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


def _precedence(version: Version) -> tuple[bool, int, int, bytes, str]:
    """A change beats a deletion, the laptop's code beats a rank's, and then the later wins."""
    laptops = [count for copy, count in version.clock.items() if copy.startswith(LAPTOP)]
    authority = max(laptops, default=0) if is_laptops_own(version.path) else 0
    exists = version.digest is not None
    return exists, authority, version.modified, version.digest or b"", version.path
