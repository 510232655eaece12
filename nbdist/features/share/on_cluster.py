"""Starting and ending shares, and visiting them around each cell and while one runs."""

import os
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import Empty, SimpleQueue

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Member, MemberId, Seat
from nbdist.cluster.roster_events import Admit
from nbdist.cluster.working_folders import by_working_folder, works_in
from nbdist.disk import paths
from nbdist.errors import NbdistError, Stopped, describe
from nbdist.features.share import messages as m
from nbdist.features.share.keeping import Modules, Round, Share
from nbdist.features.share.remembering import RememberedShares
from nbdist.net.dispatcher import result_of
from nbdist.net.loop import fulfil
from nbdist.ranks import name_ranks
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import counted

_BUSY_SECONDS = 1
_IDLE_SECONDS = 10  # Threads that a cell left behind may still write.
_IF_STOPPED = "Each shared file is whole, and the rest follow before the next cell."

Reload = Callable[[list[int], Mapping[str, Path]], list[str]]  # Gives what to tell the user.


def install(host: ClusterHost, reload: Reload) -> "Sharing":
    return Sharing(host, reload)


class Sharing:
    def __init__(self, host: ClusterHost, reload: Reload) -> None:
        self._host, self._reload = host, reload
        self._shares: dict[str, Share] = {}  # Replaced, never changed: two threads read it.
        self._remembered = RememberedShares(host.folder, host.port)
        self._lock = threading.Lock()  # For the two sets below.
        self._sharing_seats: set[Seat] = set()  # Their barriers may keep shares in step.
        self._written: set[MemberId] = set()  # A cell began there since the last complete visit.
        self._loaded: dict[Seat, Modules] = {}
        self._failed_reload: Modules = {}
        self._said: set[str] = set()
        self._progress = 0, 0
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="nbdist-share", daemon=True)
        host.listen(Admit, lambda it: self._on_seated(it.member))
        host.before_cell.insert(0, self._before_cell)  # Others look at the files that it brings.
        host.after_cell.append(self._after_cell)
        host.on_close(self._close)

    def _on_seated(self, member: Member) -> None:
        if member.hello.held:  # Its ranks may still keep an earlier notebook's shares.
            slots = member.hello.slots or range(member.hello.procs)
            with self._lock:
                self._sharing_seats |= {(member.id, slot) for slot in slots}

    def _close(self) -> None:
        if self._thread.ident is not None:
            self._tasks.put(lambda: None)
            self._thread.join(1)  # So that it can remove a file that is half here.

    # The caller's thread.

    def resume(self) -> None:
        """Go on with an earlier kernel's shares. A failure is said now, and stops the next cell."""
        try:
            remembered = self._remembered.load()
            folders = {name: it for name, it in remembered.items() if it.is_dir()}
            for name in remembered.keys() - folders.keys():
                self._host.screen.say(
                    f"{remembered[name]} is gone, so {name} is no longer shared. The other copies "
                    "stay, and %dist_share fetches them."
                )
            for name, folder in folders.items():
                self._check(name, folder, {})
            self._adopt({name: Share(self._host, name, it) for name, it in folders.items()})
            if remembered:
                self._remember(self._shares)
            if folders:
                self._announce(folders, self._visit_all(_IF_STOPPED))
        except (NbdistError, Stopped) as error:
            self._host.screen.say(str(error))

    def forget(self) -> None:
        """The next cluster begins with no share."""
        if self._shares:
            self._remember({})

    def _remember(self, shares: Mapping[str, Share]) -> None:
        try:
            self._remembered.save({name: share.folder for name, share in shares.items()})
        except NbdistError as error:
            self._host.screen.say(str(error))

    def share(self, typed: Sequence[str | Path], name: str | None, stop: bool) -> dict[str, Path]:
        self._host.check_open()
        if name is not None and (stop or len(typed) != 1):
            raise NbdistError("--as names one folder, as in `%dist_share ~/photos --as data`.")
        if stop:
            ended = [self._find(each) for each in typed] if typed else list(self._shares.values())
            self._end(ended)
            self._remember(self._shares)
            names = ", ".join(share.name for share in ended)
            self._host.screen.say(
                f"Stopped sharing {names}. Every copy stays." if ended else "Nothing is shared."
            )
        elif typed:
            self._begin(dict(self._place(each, name) for each in typed))
        else:
            lines = [_describe(share) + "." for share in self._shares.values()]
            self._host.screen.say("\n".join(lines) or "Nothing is shared: try `%dist_share runs`.")
        return {name: share.folder for name, share in self._shares.items()}

    def _find(self, typed: str | Path) -> Share:
        for share in self._shares.values():
            if share.folder == paths.typed_place(typed) or Path(share.name) == Path(typed):
                return share
        raise NbdistError(f"{typed} is not shared: %dist_share alone lists what is.")

    def _place(self, typed: str | Path, name: str | None) -> tuple[str, Path]:
        folder = paths.typed_place(typed)
        if name is None:
            try:
                name = paths.relative(typed, Path.cwd())
            except NbdistError:
                raise NbdistError(
                    f"{typed} is outside the working folder, so give it a name there: "
                    f"`%dist_share {typed} --as {folder.name or 'data'}`."
                ) from None
        if folder.exists() and not folder.is_dir():
            raise NbdistError(f"{typed} is a file: share its folder, or send it with %dist_upload.")
        return paths.placed_name(name), folder

    def _check(self, name: str, folder: Path, others: Mapping[str, Path]) -> None:
        for other, there in others.items():
            clashes = other.lower() == name.lower() or there == folder
            if clashes and (other, there) != (name, folder):
                raise NbdistError(
                    f"{there} is shared as {other} already: `%dist_share {other} --stop` ends that."
                )
        mirror = Path(os.path.realpath(self._host.folder / name))
        local = any(works_in(it, self._host.folder) for it in self._host.membership.machines)
        nested = mirror.is_relative_to(folder) or folder.is_relative_to(mirror)
        if local and nested and mirror != folder:
            raise NbdistError(
                f"The ranks on the laptop would keep a copy of {folder} in {mirror}, one inside "
                f"the other: %cd back to {self._host.folder}, or choose another name with --as."
            )

    def _begin(self, folders: Mapping[str, Path]) -> None:
        before = self._shares
        for name, folder in folders.items():
            self._check(name, folder, {**folders, **{n: it.folder for n, it in before.items()}})
        new = {n: Share(self._host, n, it) for n, it in folders.items() if n not in before}
        self._adopt(before | new)
        try:
            rounds = self._visit_all("Nothing new is shared: run it again to go on.")
            for name in new:
                for failure in rounds[name].failures.values():
                    raise NbdistError(f"{name} is not shared. {failure}")
        except BaseException:
            self._end(new.values())
            raise
        self._remember(self._shares)
        self._announce(folders, rounds)

    def _visit_all(self, if_stopped: str) -> dict[str, Round]:
        self._expect_writes({member.id for member in self._host.membership.machines})
        return self._await_visits({None}, if_stopped)

    def _expect_writes(self, members: Collection[MemberId]) -> None:
        with self._lock:
            self._written.update(members)

    def _announce(self, names: Collection[str], rounds: Mapping[str, Round]) -> None:
        for name in names:
            moved = f"; sent {rounds[name].sent:,}, fetched {rounds[name].fetched:,}"
            self._host.screen.say(f"Sharing {_describe(self._shares[name])}{moved}.")
        self._report(rounds)

    def _adopt(self, shares: dict[str, Share]) -> None:
        for outer in shares.values():
            inner = [it for it in shares.values() if it is not outer]
            by_name = [Path(it.name) for it in inner], Path(outer.name)
            by_place = [it.folder for it in inner], outer.folder
            outer.without = tuple(
                sorted(
                    {
                        path.relative_to(base).as_posix()
                        for others, base in (by_name, by_place)
                        for path in others
                        if path.is_relative_to(base)
                    }
                )
            )
        self._shares = shares
        if shares and self._thread.ident is None:
            self._thread.start()

    def _end(self, ended: Collection[Share]) -> None:
        def close() -> None:
            for share in ended:
                share.close()
                for member in self._host.membership.machines:
                    self._host.messenger.send_agent(member, m.Close(share.name))

        for share in ended:
            share.ended = True
        self._adopt({name: it for name, it in self._shares.items() if not it.ended})
        self._tasks.put(close)

    def _before_cell(self, ranks: Sequence[int]) -> None:
        if not self._shares and not self._sharing_seats:
            return
        members = self._members_of(ranks)
        if self._shares:
            rounds = self._await_visits({None}, f"Nothing ran. {_IF_STOPPED}", members)
            self._report(rounds, needed=members)
            self._reload_modules(ranks)
            self._expect_writes(members)
            self._warn_of_other_machines(ranks)
        self._brief(ranks)

    def _warn_of_other_machines(self, ranks: Sequence[int]) -> None:
        """A queued cell begins with a sync, but only among its own ranks."""
        ahead = {rank for it in self._host.runs.ahead_of(ranks) for rank in it.cell.ranks}
        folders = [{rank for it in members for rank in it.ranks} for members in self._folders()]
        if others := [rank for it in folders if it.isdisjoint(ranks) for rank in it & ahead]:
            self._host.screen.say(
                f"This cell may begin without the shared files that the cell ahead writes on "
                f"{name_ranks(others)}. If it needs them, run it there too, or end that cell "
                "with dist.barrier()."
            )

    def _after_cell(self, ranks: Sequence[int]) -> None:
        if self._shares:
            members = self._members_of([it for it in ranks if it < self._host.membership.size])
            if_stopped = f"The cell had ended. {_IF_STOPPED}"
            self._report(self._await_visits({*members}, if_stopped, members))

    def _members_of(self, ranks: Sequence[int]) -> set[MemberId]:
        return {self._host.membership.member_of(rank).id for rank in ranks}

    def _await_visits(
        self, scanned: set[MemberId | None], if_stopped: str, cells_own: Collection[MemberId] = ()
    ) -> dict[str, Round]:
        """Those where a cell began since the last complete visit are scanned too."""
        with self._lock:
            scanned = scanned | self._written
        answer: Future[dict[str, Round]] = Future()

        def show() -> None:
            self._host.check_open()
            done, progress.total = self._progress
            progress.reach(done)

        with ProgressPanel(self._host.screen, "Sharing files", if_stopped) as progress:
            self._tasks.put(lambda: fulfil(answer, lambda: self._visit(scanned, cells_own, True)))
            rounds = result_of(answer, show)
        progress.finish_if_shown("")
        return rounds

    def _report(self, rounds: Mapping[str, Round], needed: Collection[MemberId] = ()) -> None:
        self._host.say_notices()
        for name, visit in rounds.items():
            for line in dict.fromkeys(visit.problems):
                self._host.screen.say(line)
            for member, failure in visit.failures.items():
                text = f"The shared folder {name} is not in step. {failure}"
                if needed and (member is None or member in needed):
                    raise NbdistError(f"{text} Nothing ran: `%dist_share {name} --stop` ends it.")
                self._host.screen.say(text)

    def _reload_modules(self, ranks: Sequence[int]) -> None:
        modules = {
            path: it for share in self._shares.values() for path, it in share.modules.items()
        }
        behind = [
            rank
            for rank in ranks
            if self._loaded.get(self._host.membership.seat_of(rank), {}) != modules
        ]
        if not behind:
            return
        try:
            lines = self._reload(behind, {path: place for path, (place, _) in modules.items()})
        except KeyboardInterrupt:
            raise Stopped("KeyboardInterrupt: stopped a module's reload. Nothing ran.") from None
        except NbdistError as error:
            # Only once, as a cell may be what mends it.
            is_news, self._failed_reload = self._failed_reload != modules, modules
            if is_news:
                raise NbdistError(f"{error} Nothing ran.") from None
            lines = [str(error)]
        else:
            self._loaded |= {self._host.membership.seat_of(rank): modules for rank in behind}
        for line in lines:
            self._host.screen.say(line)

    def _brief(self, ranks: Sequence[int]) -> None:
        """Before every cell, since ranks restart and their numbers change."""
        membership, machines = self._host.membership, [-1] * self._host.membership.size
        for members in self._folders():
            for member in members:
                for rank in member.ranks:
                    machines[rank] = members[0].ranks[0]
        cell = secrets.token_hex(6)
        after = max((run.cell.id for run in self._host.runs.queue()), default=0)
        for members in self._folders():
            sites = [it for share in self._shares.values() if (it := share.site_of(members[0]))]
            there = [rank for rank in ranks if membership.member_of(rank) in members]
            on_laptop = works_in(members[0], self._host.folder)
            self._host.messenger.send(there, m.Shares(sites, machines, on_laptop, cell, after))
        seats = set(map(self._host.membership.seat_of, ranks))
        with self._lock:
            if self._shares:
                self._sharing_seats |= seats
            else:
                self._sharing_seats -= seats

    def _folders(self) -> list[list[Member]]:
        """The machines in reach, by working folder. The first of each speaks for the others."""
        membership = self._host.membership
        here = [it for it in membership.machines if it.present and it.ranks]
        laptops = [it for it in here if works_in(it, self._host.folder)]
        others = by_working_folder(membership, [it.ranks[0] for it in here if it not in laptops])
        folders = [list(map(membership.member_of, firsts)) for firsts in others.values()]
        return [laptops, *folders] if laptops else folders

    # Its own thread.

    def _serve(self) -> None:
        waited, was_busy = 0, False
        while not self._host.closed:
            try:
                self._tasks.get(timeout=_BUSY_SECONDS)()
                waited = 0
            except Empty:
                waited += _BUSY_SECONDS
                if self._shares and (waited >= _IDLE_SECONDS or self._is_busy() or was_busy):
                    waited, was_busy = 0, self._is_busy()
                    self._follow()
        for share in self._shares.values():
            share.close()

    def _is_busy(self) -> bool:
        return bool(self._host.membership.ranks_in("busy"))

    def _follow(self) -> None:
        """Fetches only: a running cell's files and modules are left as they are."""
        try:
            rounds = self._visit({it.id for it in self._host.membership.machines}, (), update=False)
            problems = {line for visit in rounds.values() for line in visit.problems}
        except Exception as error:
            problems = {f"The shared folders could not be fetched: {describe(error)}"}
        self._host.notices.extend(problems - self._said)
        self._said = problems

    def _visit(
        self, scanned: set[MemberId | None], cells_own: Collection[MemberId], update: bool
    ) -> dict[str, Round]:
        membership, folders, rounds = self._host.membership, self._folders(), {}
        busy = {membership.member_of(rank).id for rank in membership.ranks_in("busy")}
        machines, with_news, updated = [], scanned & {None}, set()
        for members in folders:
            speaker, ids = members[0], {member.id for member in members}
            machines.append(speaker)
            if ids & scanned:
                with_news.add(speaker.id)
            if update and (ids.intersection(cells_own) or not ids & busy):
                updated.add(speaker.id)
        at_rest = not (busy or self._host.runs.queue())
        for name, share in self._shares.items():
            self._progress = 0, 0
            visit = rounds[name] = Round(machines, with_news, updated, self._note_progress, at_rest)
            share.visit(visit)
            self._host.notices.extend(visit.notes)
        if update and not any(visit.failures for visit in rounds.values()):
            with self._lock:
                self._written -= {it.id for members in folders for it in members} - busy
        return rounds

    def _note_progress(self, done: int, total: int) -> None:
        self._progress = done, total


def _describe(share: Share) -> str:
    return f"{share.name} ({share.folder}): {counted(share.files, 'file')}"
