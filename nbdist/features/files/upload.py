"""What an upload sends: files of the laptop, under the names that they take on the machines."""

import glob
import hashlib
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from nbdist.disk import copying, paths
from nbdist.disk.listing import list_files
from nbdist.errors import NbdistError
from nbdist.features.files.messages import ExpectFiles
from nbdist.protocol.chunks import Entry
from nbdist.transfer.channel import RequestChannel
from nbdist.transfer.copying import copy
from nbdist.transfer.files import FileSource
from nbdist.transfer.progress import ProgressPanel


@dataclass(frozen=True)
class Upload:
    folder: Path
    entries: list[Entry]
    ignored: list[str]
    originals: dict[Entry, Entry] = field(default_factory=dict)  # Of those that `--as` renames.

    def place_of(self, entry: Entry) -> Path:
        return self.folder / self.originals.get(entry, entry).path

    def hashed(self, entry: Entry, pulse: copying.Pulse) -> Entry:
        path = self.originals.get(entry, entry).path
        digest = entry.digest or copying.describe_file(self.folder, path, pulse).digest
        return replace(entry, digest=digest)

    def origins(self) -> dict[str, str]:
        return {
            paths.portable(it.path): hashlib.sha256(os.fsencode(self.place_of(it))).hexdigest()[:12]
            for it in self.entries
        }

    def send(
        self,
        agent: RequestChannel,
        transfer: int,
        entries: list[Entry],
        progress: ProgressPanel,
        to: str = "",
    ) -> None:
        """`to` is a folder of that machine, in place of its working folder."""
        if entries:
            source = FileSource(self.folder, [self.originals.get(it, it) for it in entries])
            agent.ask(ExpectFiles(transfer, entries, to), progress.advance)
            copy(transfer, source, agent, source.size, progress.advance)


def size_of(entries: list[Entry]) -> int:
    return sum(entry.size for entry in entries)


def plan_upload(typed: list[str | Path], name: str | None, pulse: copying.Pulse) -> Upload:
    if name is None:
        listing = list_files(Path.cwd(), typed, pulse, lazy=True)
        return Upload(Path.cwd(), listing.entries, listing.ignored)
    source, target = paths.typed_place(typed[0]), paths.placed_name(name)
    # The source itself, or the folder in which a pattern's wildcards begin.
    folder = next((it for it in (source, *source.parents) if it.is_dir()), source.parent)
    rest = source.relative_to(folder).as_posix()
    if rest == "." or (glob.escape(rest) != rest and not source.exists()):
        listing = list_files(folder, [rest], pulse, lazy=True)
        originals = {replace(it, path=_joined(target, it.path)): it for it in listing.entries}
        return Upload(folder, list(originals), listing.ignored, originals)
    if not source.is_file():
        raise NbdistError(f"There is no file or folder {source}: check the path.")
    if target == "." or name.endswith(("/", "\\")):
        target = paths.portable(_joined(target, source.name))
    original = copying.describe_file(source.parent, source.name, pulse, lazy=True)
    renamed = replace(original, path=target)
    return Upload(source.parent, [renamed], [], {renamed: original})


def _joined(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))
