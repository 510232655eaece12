"""Hugging Face's cache on this machine. It needs no huggingface_hub, which a PC may still lack.

Arriving files are real files in `snapshots/COMMIT/`, as the library itself writes them on Windows.
"""

import contextlib
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from nbdist.disk import copying
from nbdist.errors import NbdistError
from nbdist.features.files.hub.repository import Repository
from nbdist.machine.whole_files import write_whole
from nbdist.protocol.chunks import Entry
from nbdist.wording import name_size

RECORD = "nbdist.json"  # In the repository's folder, so it goes when that is deleted.


class UploadedVersion(Struct, frozen=True):
    commit: str
    files: list[str]
    left_out: list[str]  # The hub has these too.
    version: Literal[1] = 1


def cache_folder() -> Path:
    """The one that this process's huggingface_hub uses, or will use once it is imported."""
    folder = getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", None)
    if folder is None:
        home = os.getenv("HF_HOME", os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
        folder = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    return Path(os.path.abspath(os.path.expandvars(os.path.expanduser(folder))))


def snapshot_path(repository: Repository, commit: str) -> str:
    return f"{repository.folder}/snapshots/{commit}"


def main_commit(cache: Path, repository: Repository) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return (cache / repository.folder / "refs/main").read_text("ascii").strip()
    return None


def uploaded_version(cache: Path, repository: Repository) -> UploadedVersion | None:
    """None once a file of it is gone, or another program has fetched a later version."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        text = (cache / repository.folder / RECORD).read_bytes()
        record = msgspec.json.decode(text, type=UploadedVersion)
        snapshot = cache / snapshot_path(repository, record.commit)
        is_whole = all((snapshot / it).is_file() for it in record.files)
        if is_whole and record.commit == main_commit(cache, repository):
            return record
    return None


def adopt(cache: Path, repository: Repository, record: UploadedVersion) -> None:
    """Make this the version that loads. Until then, the earlier one stays whole and in use."""
    if uploaded_version(cache, repository) == record:
        return
    contents = {RECORD: msgspec.json.encode(record), "refs/main": record.commit.encode()}
    for name, content in contents.items():
        place = cache / repository.folder / name
        draft = cache / repository.folder / f".{os.getpid()}{copying.PARTIAL_SUFFIX}"
        with copying.explained("write", place):
            place.parent.mkdir(parents=True, exist_ok=True)
            write_whole(place, draft, lambda file, content=content: file.write(content))  # type: ignore[misc]


def missing_entries(
    cache: Path, repository: Repository, entries: list[Entry], pulse: copying.Pulse
) -> list[Entry]:
    """A file that another version has is hard-linked, which Windows allows to any user."""
    missing = [it for it in entries if not copying.is_current(cache, it, pulse)]
    by_size = defaultdict(list)
    for file in (cache / repository.folder).glob("snapshots/**/*") if missing else ():
        if file.is_file():
            by_size[file.stat().st_size].append(file.resolve())
    missing = [it for it in missing if not _link(cache, it, by_size[it.size], pulse)]
    check_room(cache, repository, sum(it.size for it in missing))
    return missing


def _link(cache: Path, entry: Entry, candidates: list[Path], pulse: copying.Pulse) -> bool:
    for file in candidates:
        if copying.describe_file(file.parent, file.name, pulse).digest == entry.digest:
            with contextlib.suppress(OSError):  # exFAT has no links, so the file is sent.
                (cache / entry.path).parent.mkdir(parents=True, exist_ok=True)
                os.link(file, cache / entry.path)
                return True
    return False


def check_room(cache: Path, repository: Repository, size: int) -> None:
    with copying.explained("write", cache):
        cache.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(cache).free
    if size > free:
        raise NbdistError(
            f"{repository.name} needs {name_size(size)} more in {cache}, which has "
            f"{name_size(free)} free: make room there, or set HF_HOME to a larger drive."
        )
