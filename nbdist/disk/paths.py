"""Which paths may cross between machines: those inside the folder that every system can hold."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path

from nbdist.errors import NbdistError

OUTBOX_FOLDER = ".nbdist-outbox"  # In a working folder: checkpoints on their way.

_FORBIDDEN = re.compile(r'[<>:"|?*\\\x00-\x1f\ud800-\udfff]')
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.I)
_ROOTED = re.compile(r"/|[A-Za-z]:|~(/|$)")
_MAX_NAME_BYTES = 255


def relative(typed: str | os.PathLike[str], folder: Path) -> str:
    """What the user typed, with either slash, as a path from `folder`. "." is the folder."""
    text = os.fspath(typed)
    if not text.strip() or "\0" in text:
        raise NbdistError(f"{text!r} is not a path: name a file or folder in {folder}.")
    path = posixpath.normpath(text.replace("\\", "/"))
    if _ROOTED.match(path):
        whole = Path(os.path.expanduser(path))
        for base in (folder, folder.resolve()):
            if whole.is_relative_to(base):
                return whole.relative_to(base).as_posix()
    elif path.partition("/")[0] != "..":
        return path
    raise NbdistError(f"{text} is outside the working folder, {folder}: give a path inside it.")


def portable(path: str) -> str:
    """`path` as it is written on arrival. Refuses one that Windows cannot hold."""
    for name in path.split("/"):
        if name in ("", ".", ".."):
            raise NbdistError(f"{path!r} does not name a file inside the working folder.")
        if obstacle := _obstacle(name):
            raise NbdistError(f"Windows cannot hold {path!r}, as {obstacle}: rename it.")
    return unicodedata.normalize("NFC", path)  # A Mac may store é as two characters.


def _obstacle(name: str) -> str:
    if found := _FORBIDDEN.search(name):
        return f"it has {found[0]!r} in it"
    if name.endswith((".", " ")):
        return "a name ends in a dot or a space"
    if _DEVICE.fullmatch(name):
        return f"{name} names a device there"
    return "a name is too long" if len(name.encode()) > _MAX_NAME_BYTES else ""


def inside(folder: Path, path: str) -> Path:
    """The real place of `path`, which links may not lead out of `folder`."""
    place = Path(os.path.realpath(folder / path))
    if not place.is_relative_to(os.path.realpath(folder)):
        raise NbdistError(
            f"{path} leads to {place}, outside the working folder: "
            "replace the link with what it points to, or leave it out."
        )
    return place


def is_code_or_settings(path: str) -> bool:
    """A module, a notebook, or anything hidden."""
    # Windows also knows .git by a short name, GIT~1.
    hidden = any(re.match(r"\.|[^.]{1,6}~[0-9]", part) for part in path.split("/"))
    return hidden or path.lower().endswith((".py", ".pyc", ".ipynb"))


def placed_name(typed: str | os.PathLike[str]) -> str:
    """What follows `--as`, as a path from the working folder of any machine."""
    path = posixpath.normpath(os.fspath(typed).replace("\\", "/"))
    if not os.fspath(typed).strip() or _ROOTED.match(path) or path.partition("/")[0] == "..":
        raise NbdistError(
            f"--as takes a name inside the workers' folder, as in `--as data`, not {str(typed)!r}."
        )
    return path if path == "." else portable(path)


def typed_place(typed: str | os.PathLike[str]) -> Path:
    """The real place of what the user typed, anywhere on this machine."""
    text = os.fspath(typed)
    if not text.strip() or "\0" in text:
        raise NbdistError(f"{text!r} is not a path: name a file or folder.")
    return Path(os.path.realpath(os.path.expanduser(text.replace("\\", "/"))))
