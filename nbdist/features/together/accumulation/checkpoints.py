"""Only the leader writes checkpoints, so the other ranks borrow the one that all must load."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.features.together.accumulation.lockstep import Lockstep

_PIECE = 32 << 20


@contextlib.contextmanager
def on_every_rank(
    ranks: Lockstep, own: str | os.PathLike[str] | None, claim: int = 0, skip: Collection[str] = ()
) -> Iterator[str | None]:
    """The file or folder of the lowest rank with the greatest claim. None if no rank has one."""
    path = Path(own or "")
    files = _files(path, skip) if own and path.exists() else {}
    listing = {name: (file.stat().st_size, _checksum(file)) for name, file in files.items()}
    everyones = ranks.values("a search for a checkpoint", (bool(files), claim, path.name, listing))
    source = max(everyones, key=lambda rank: everyones[rank][:2])
    *_, name, wanted = everyones[source]
    if all(theirs == wanted for *_, theirs in everyones.values()):
        yield str(path) if wanted else None
        return
    with tempfile.TemporaryDirectory(prefix="nbdist-", ignore_cleanup_errors=True) as folder:
        copy = Path(folder, name)
        for member, (size, _) in wanted.items():
            for start in range(0, size or 1, _PIECE):
                piece = [_read(files[member], start)] if size and source == ranks.rank else []
                received = ranks.gather("a copy of a checkpoint", payload=piece)
                if source not in received:
                    raise NbdistError(f"{ranks.name(source)} has {name}, and left. Bring it back.")
                if listing != wanted:
                    (copy / member).parent.mkdir(parents=True, exist_ok=True)
                    with (copy / member).open("ab") as file:
                        file.writelines(received[source].payload)
        yield str(path if listing == wanted else copy)


def _files(path: Path, skip: Collection[str]) -> dict[str, Path]:
    if path.is_file():
        return {"": path}
    found = (it for it in sorted(path.rglob("*")) if it.is_file() and it.name not in skip)
    return {it.relative_to(path).as_posix(): it for it in found}


def _read(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_PIECE)


def _checksum(path: Path) -> int:
    total = 0
    for start in range(0, path.stat().st_size, _PIECE):
        total = zlib.crc32(_read(path, start), total)
    return total
