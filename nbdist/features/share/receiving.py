"""Doing to a copy's files what the rule says, so that each is whole and none is lost."""

import contextlib
import itertools
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbdist.disk.copying import PARTIAL_SUFFIX, Draft, Pulse, chunks_of, explained
from nbdist.disk.paths import portable
from nbdist.disk.walking import is_clutter, is_environment
from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.databases import companions_of
from nbdist.features.share.deleting import Deleter, InUse, dated
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.ledger import LedgerEntry
from nbdist.features.share.rule import Ruling, Version, is_laptops_own, key_of, name_aside, rule_on
from nbdist.features.share.scanning import has_journal, is_link, stamp_at
from nbdist.machine.whole_files import replace
from nbdist.transfer.ends import Sink
from nbdist.wording import first_few

_WORTH_COPYING_BYTES = 2**16  # From a file here with the same content, as after a rename.
_ABANDONED_SECONDS = 3600


class _VersionDraft(Draft):
    """A file, or the new end of one, on its way in."""

    def __init__(self, folder: Path, version: Version, start: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < version.size - start:
            raise OSError(0, "The disk is full")
        # Not beside its target: libraries take a checkpoint's folder for the checkpoint.
        super().__init__(folder / f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
        self.version, self.start = version, start
        self.beginning = b""  # The digest of what comes before `start`.

    def is_sound(self) -> bool:
        """False if the sender's file changed meanwhile. Its next scan tells of that."""
        # Flushing is too slow for each of many small files.
        return self.seal(self.version.digest or b"", flush=self.size > _WORTH_COPYING_BYTES)


class _Beginning(Sink):
    """What arrives of a file while its sender is still hashing it."""

    def __init__(self, draft: _VersionDraft) -> None:
        self.draft: _VersionDraft | None = draft
        self.is_offered = False  # The sender has been told how long it is, so it grows no more.

    def write(self, offset: int, data: memoryview) -> None:
        if self.draft and not self.is_offered:
            try:
                self.draft.add(data)
            except OSError:
                self.close()

    def close(self) -> None:
        if self.draft:
            self.draft.discard()
            self.draft = None


class Receiver:
    """`guarded` is for what ranks send to a folder on the laptop."""

    def __init__(self, copy: Copy, pulse: Pulse, guarded: bool) -> None:
        self._copy, self._ledger, self._folder = copy, copy.ledger, copy.folder
        self._pulse, self._guarded = pulse, guarded
        self._draft: _VersionDraft | None = None
        self._beginnings: dict[str, _Beginning] = {}  # By path.
        self._receipt = m.Receipt()
        self._deleter = Deleter(copy, pulse, guarded, self._receipt)

    @property
    def is_amid_file(self) -> bool:
        return self._draft is not None

    def close(self) -> None:
        if self._draft:
            self._draft.discard()
            self._draft = None

    def sweep(self) -> None:
        """Remove the drafts of processes that were killed."""
        pattern = f".*{PARTIAL_SUFFIX}"
        for place in *self._folder.glob(pattern), *self._copy.aside.folder.glob(pattern):
            with contextlib.suppress(OSError):
                if time.time() - place.stat().st_mtime > _ABANDONED_SECONDS:
                    place.unlink()

    def expect_beginning(self, version: Version) -> Sink:
        with self._copy.turn(self._pulse), explained("write", self._copy.shown(version.path)):
            self._copy.check_drive()
            beginning = _Beginning(_VersionDraft(self._folder, version, 0))
        self._beginnings[version.path] = beginning
        return beginning

    def consider(self, versions: list[Version]) -> m.Receipt:
        with self._turn(m.Receipt()):
            twins = {
                it.version.digest: it
                for it in self._ledger.holdings.values()
                if it.stamp and it.version.size > _WORTH_COPYING_BYTES
            }
            for version in versions:
                with self._attempt(version):
                    if not self._settle(version):
                        self._obtain(version, twins.get(version.digest))
            if any(it.digest is None for it in versions):
                self._deleter.remove_left_over_folders()
        return self._receipt

    def write(self, pieces: Iterable[tuple[m.Span, int, memoryview]], receipt: m.Receipt) -> None:
        """Each piece comes with its offset in its span."""
        with self._turn(receipt):
            for span, offset, data in pieces:
                with self._attempt(span.version):
                    self._write(span, offset, data)

    @contextlib.contextmanager
    def _turn(self, receipt: m.Receipt) -> Iterator[None]:
        copy, self._receipt = self._copy, receipt
        self._deleter = Deleter(copy, self._pulse, self._guarded, self._receipt)
        with copy.turn(self._pulse):
            copy.check_drive()
            copy.note_removals(amid_writes=True)  # Or what arrives would pass for having outlived.
            yield
            waiting = dict.fromkeys(self._receipt.waiting)
            if unnamed := [it for it in waiting if not copy.events.time_of("named", it)]:
                self._receipt.notes.append(
                    f"A program has {first_few(list(map(copy.shown, unnamed)))} open, so a change "
                    "from another machine waits: it arrives once the file is closed here."
                )
            for path in unnamed:
                copy.events.add("named", path)

    @contextlib.contextmanager
    def _attempt(self, version: Version) -> Iterator[None]:
        self._pulse()
        try:
            yield
        except InUse:
            self._copy.held_back[version.path] = version.digest
            self.close()
        except OSError as error:
            self.close()
            shown = self._copy.shown(rule.removed_folder(version) or version.path)
            self._receipt.problems[version.path] = (
                f"Cannot {'delete' if version.digest is None else 'write'} "
                f"{shown} ({error.strerror or error}): check the free "
                "space and the permissions, and that no program holds it open."
            )

    def _obtain(self, version: Version, twin: LedgerEntry | None) -> None:
        held = self._ledger.holdings.get(key_of(version.path))
        may_grow = held and held.stamp and not has_journal(held.stamp)
        shorter = held and may_grow and held.version.size < version.size
        # Only a new end can arrive while it is open, so the rest need not be sent.
        was_tried = self._copy.held_back.get(version.path) == version.digest
        if held and held.stamp and (was_tried or not shorter):
            self._deleter.check_closed(held.path)
        if twin and not shorter:
            self.close()
            draft = self._draft = _VersionDraft(self._folder, version, 0)
            with contextlib.suppress(FileNotFoundError):
                for data in self._chunks(twin.path, version.size):
                    draft.add(data)
            arrived = draft.is_sound() and self._settle(version, draft)
            self.close()
            if arrived:
                return
        start = held.version if held and shorter and held.version.size else None
        if (begun := self._beginnings.pop(version.path, None)) and begun.draft and not start:
            self._beginnings[version.path], begun.is_offered = begun, True
            start = Version(version.path, {}, begun.draft.digest.digest(), begun.draft.size)
        self._receipt.wants.append(m.Want(version, start))

    def _chunks(self, path: str, size: int) -> Iterator[bytes]:
        with self._copy.open_files.read(self._folder / path) as file:
            yield from chunks_of(file, size, self._pulse)

    def _write(self, span: m.Span, offset: int, data: memoryview) -> None:
        version = span.version
        if offset == 0:
            self.close()
            self._begin(span)
        draft = self._draft
        if not draft or (draft.version, draft.start + draft.size) != (version, span.start + offset):
            self.close()
            return
        draft.add(data)
        if draft.start + draft.size == version.size:
            if draft.is_sound() and not self._settle(version, draft):
                raise OSError(0, "It changed here meanwhile")
            self.close()

    def _begin(self, span: m.Span) -> None:
        begun = self._beginnings.pop(span.version.path, None)
        if begun and begun.draft and span.start:
            self._draft, begun.draft = begun.draft, None
            self._draft.version = span.version
            return
        self._draft = _VersionDraft(self._folder, span.version, span.start)
        if span.start and (held := self._ledger.holdings.get(key_of(span.version.path))):
            for chunk in self._chunks(held.path, span.start):
                self._draft.digest.update(chunk)
            self._draft.beginning = self._draft.digest.digest()

    def _settle(self, theirs: Version, draft: _VersionDraft | None = None) -> bool:
        """False if that takes data which `draft` does not have."""
        held = self._ledger.holdings.get(key_of(theirs.path))
        if not rule_on(held.version if held else None, theirs) or not self._has_place_for(theirs):
            return True
        if rule.removed_folder(theirs):
            self._deleter.apply_removal(theirs)
            return True
        removals = self._ledger.removals_over(theirs.path)
        if theirs.digest == b"" and not rule.outlives(theirs, removals):
            return True  # The folder has been removed since.
        in_sight = held.path if held and held.stamp is not None else None
        held = self._copy.note(in_sight or theirs.path, self._pulse)
        mine = held.version if held else None
        if (ruling := rule_on(mine, theirs)) is None:
            return True
        version = ruling.version
        same = version.digest == (mine.digest if mine else None)
        renamed = mine and mine.path != version.path and version.digest is not None
        if self._guarded and (renamed or not same) and is_laptops_own(version.path):
            self._receipt.refused.append(version.path)
        elif held and renamed and self._is_another_file(version.path, held.path):
            raise OSError(0, f"Windows and macOS take it for {held.path}, so rename one of the two")
        elif held and not same and version.digest is None and self._deleter.spares(held, version):
            pass
        elif same:
            self._keep(held, version, bool(renamed))
        elif held and version.digest is None:
            self._deleter.delete(held, version)
        elif version.path.endswith("/"):
            with dated(self._copy, version):
                (self._folder / version.path).mkdir(exist_ok=True)
                os.utime(self._folder / version.path, ns=(version.modified, version.modified))
            self._ledger.put(LedgerEntry(version, version.path, ()))
        elif draft is None or not self._install(held, ruling, draft):
            return False
        # Until the winner's copy hears of the merged clock, its next change would be a conflict.
        self._receipt.has_news |= version not in (mine, theirs)
        if ruling.undeletes and version.path not in self._receipt.refused:
            self._receipt.notes.append(
                f"{self._copy.shown(version.path)} was deleted or renamed on one machine and "
                "changed on another, so it stays."
            )
        return True

    def _has_place_for(self, version: Version) -> bool:
        """A sender is not believed: nothing is written where this copy would not look."""
        whole = rule.removed_folder(version) or version.path
        path = whole.removesuffix("/")
        names = path.split("/")
        try:
            is_sound = portable(path) == path and not any(map(is_clutter, names))
        except NbdistError:
            is_sound = False
        is_folder = path != whole
        if whole != version.path and (version.digest is not None or not is_folder):
            return False
        if not is_sound or (version.digest is not None and is_folder == bool(version.digest)):
            return False
        above = [self._folder.joinpath(*names[:depth]) for depth in range(1, len(names))]
        folders = [*above, self._folder / path] if is_folder else above
        if any(key_of(f"{path}/").startswith(key_of(f"{it}/")) for it in self._copy.without):
            return False
        if any(is_link(it) or is_environment(it) for it in folders):
            raise OSError(0, "A link or a virtual environment is in its way")
        return True

    def _is_another_file(self, path: str, held: str) -> bool:
        """Where case counts, a name may be taken by a file that the share has left out."""
        place, ours = self._folder / path, self._folder / held
        return place.is_file() and not (ours.exists() and place.samefile(ours))

    def _keep(self, held: LedgerEntry | None, version: Version, renamed: bool) -> None:
        path, stamp = (held.path, held.stamp) if held else (version.path, None)
        if renamed and stamp is not None:  # Only the case of its letters differs.
            (self._folder / version.path).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):
                os.rename(self._folder / path, self._folder / version.path)
                if path.endswith("/"):
                    self._note_move(path, version.path)
                path, stamp = version.path, stamp_at(self._folder, version.path)
        self._ledger.put(LedgerEntry(version, path, stamp, bool(held and held.own)))

    def _note_move(self, folder: str, to: str) -> None:
        """What a renamed folder holds would otherwise pass for deleted, and then for new."""
        for it in [it for it in self._ledger.holdings.values() if it.path.startswith(folder)]:
            self._ledger.put(
                LedgerEntry(it.version, to + it.path.removeprefix(folder), it.stamp, it.own)
            )

    def _install(self, held: LedgerEntry | None, ruling: Ruling, draft: _VersionDraft) -> bool:
        version, old = ruling.version, held if held and held.stamp else None
        if draft.start and (old is None or old.version.digest != draft.beginning):
            return False
        path = old.path if old and old.version.path == version.path else version.path
        target = self._folder / path
        grows = draft.start or (old and old.version.size == 0)
        with dated(self._copy, version):
            if old and grows and self._can_extend(old, path):
                _extend(target, draft)
            else:
                self._replace(old, ruling, draft, target)
        stamp = stamp_at(self._folder, path)
        if stamp and stamp[0] != version.size:  # A program added to it too, as the next scan finds.
            stamp = version.size, 0, 0
        self._ledger.put(LedgerEntry(version, path, stamp))
        self._receipt.changed += 1
        return True

    def _can_extend(self, old: LedgerEntry, path: str) -> bool:
        place = self._folder / path
        is_plain = old.path == path and not place.is_symlink() and not companions_of(place)
        return is_plain and place.stat().st_nlink == 1

    def _replace(
        self, old: LedgerEntry | None, ruling: Ruling, draft: _VersionDraft, target: Path
    ) -> None:
        version = ruling.version
        if old:
            self._deleter.check_closed(old.path)
            self._copy.aside.forget(old.version)
        if old and draft.start:
            end = draft.place.read_bytes()
            shutil.copyfile(self._folder / old.path, draft.place)
            with open(draft.place, "ab") as file:
                file.write(end)
        if version.executable and not self._guarded:
            draft.make_executable()
        os.utime(draft.place, ns=(version.modified, version.modified))
        if old and ruling.keep_both and not draft.start:
            self._set_aside(old)
        if old:
            self._deleter.delete_companions(old.path)
        if old and self._folder / old.path != target and (self._folder / old.path).exists():
            replace(self._folder / old.path, target)
        replace(draft.place, target)

    def _set_aside(self, loser: LedgerEntry) -> None:
        for attempt in itertools.count():
            path = name_aside(loser.version, attempt)
            there = self._copy.note(path, self._pulse)
            if not os.path.lexists(self._folder / path):
                break
            if there and there.version.digest == loser.version.digest:
                return
        for ending in "", *companions_of(self._folder / loser.path):
            replace(self._folder / (loser.path + ending), self._folder / (path + ending))
        self._copy.note(path, self._pulse)
        self._receipt.has_news = True
        self._receipt.notes.append(
            f"{self._copy.shown(loser.path)} was changed in two places. Both versions are kept: "
            f"the one from here is {self._copy.shown(path)}."
        )


def _extend(target: Path, draft: _VersionDraft) -> None:
    """In place, since TensorBoard and `tail -f` keep reading the file that they opened."""
    before = target.stat()
    try:
        with open(draft.place, "rb") as end, open(target, "ab") as file:
            shutil.copyfileobj(end, file)
    except BaseException:  # A part would pass for a later version, and take the whole one's name.
        os.truncate(target, draft.start)
        os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
        raise
    os.utime(target, ns=(draft.version.modified, draft.version.modified))
