"""Calling a function on each of the notebook's items, on whichever rank is free."""

import keyword
import reprlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.runs import Run, Solo
from nbdist.errors import NbdistError, RemoteError, Stopped
from nbdist.features.map import messages as m
from nbdist.features.map import reporting
from nbdist.features.map.fingerprint import fingerprint
from nbdist.features.map.reporting import Trouble
from nbdist.features.map.shelf import Shelf
from nbdist.features.map.sweep import Failure, Sweep, this_laptop
from nbdist.features.map.tasks import Tasks
from nbdist.features.map.watching import RoundWatcher, refuse
from nbdist.group.held_interrupts import held_interrupts
from nbdist.net.dispatcher import Caller
from nbdist.packing.payload import Packed
from nbdist.protocol.encoding import pack
from nbdist.ranks import RankSpec, name_ranks, name_with_hosts
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import counted

Function = str | Callable[[Any], Any]

_STOP_SECONDS = 0.5  # How long Stop waits for results. Later ones come with --rest or %dist_wait.
_CLOSING_SECONDS = 10


class UnknownFunction(NbdistError):
    """None of the ranks has a variable of that name."""


@dataclass(frozen=True)
class Options:
    name: str
    rest: bool
    keep_going: bool
    batch: int | None
    background: bool
    line: str  # The magic's, without --as and --rest.

    def __post_init__(self) -> None:
        name, batch = self.name, self.batch
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise NbdistError(f"{name!r} cannot be a variable's name: try `--as scores`.")
        is_number = isinstance(batch, Integral) and not isinstance(batch, bool)
        if batch is not None and not (is_number and batch > 0):
            raise NbdistError(f"A batch is a whole number of items above zero, not {batch!r}.")


@dataclass(frozen=True)
class _Call:
    name: str
    packed: Packed | None  # If the function is the notebook's.
    options: Options


def install(host: ClusterHost, notebook: str) -> "Maps":
    """`notebook` is what it is known by after a restart."""
    return Maps(host, notebook)


class Maps:
    def __init__(self, host: ClusterHost, notebook: str) -> None:
        self.shelf = Shelf(host, notebook)
        self._host, self._collector = host, self.shelf.collector
        self._watchers: dict[tuple[str, int], RoundWatcher] = {}
        host.on(m.GetTasks, self._pass_on)
        host.around_wait(m.MapNote, self._around_wait)

    def _pass_on(self, request: m.GetTasks, caller: Caller) -> None:
        if watcher := self._watchers.get((request.sweep, request.round)):
            watcher.post(request, caller)
        else:
            refuse(caller)

    # Starting.

    def map(
        self, function: Function, items: Iterable[Any], spec: RankSpec, options: Options
    ) -> Any:
        host, name = self._host, options.name
        self._check_name_is_free(options)
        ranks = host.select_for_background(spec) if options.background else host.select(spec)
        call = self._call_of(function, ranks, options)
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise NbdistError(f"The items are a {type(items).__name__}: give a list of them.")
        listed = list(items)
        find = self.shelf.to_finish if options.rest else self.shelf.add
        if (sweep := find(name, len(listed), fingerprint(listed))) is None:
            host.screen.say(f"Nothing is left to do: `{name}` has all its results.")
            return self.shelf.variables[name]
        try:
            sweep.is_in_use, sweep.value_id = True, id(self.shelf.variables.get(name))
            sweep.items, sweep.ticket.line = listed, options.line
            sweep.ticket.function, sweep.ticket.keep_going = call.name, options.keep_going
            if options.background and not sweep.is_complete:
                return self._start_in_background(sweep, call, ranks)
            self._run_here(sweep, call, ranks)
        finally:
            sweep.is_in_use = False
        return sweep.as_list()

    def _check_name_is_free(self, options: Options) -> None:
        for run in filter(None, map(self._run_of, self.shelf.named(options.name))):
            if not run.stopping and (options.background or not run.done):
                raise NbdistError(
                    f"Cell {run.cell.number} is a map into `{options.name}` too: let %dist_wait "
                    "fetch its results first, or choose another name with --as."
                )

    def _run_of(self, sweep: Sweep) -> Run | None:
        """The one that `%dist_wait` has yet to show."""
        note = pack(m.MapNote(sweep.id, sweep.ticket.rounds))
        return next((it for it in self._host.runs.awaiting_wait() if it.cell.note == note), None)

    def _call_of(self, function: Function, ranks: list[int], options: Options) -> _Call:
        if callable(function):
            name = getattr(function, "__name__", type(function).__name__)
            return _Call(name, Packed({name: function}), options)
        if not isinstance(function, str) or not all(map(str.isidentifier, function.split("."))):
            raise NbdistError(
                f"{reprlib.repr(function)} is neither a function nor the name of one."
            )
        name, messenger = function.partition(".")[0], self._host.messenger
        has_it = messenger.gather(messenger.call(ranks, m.HasName(name)))
        lacking = [rank for rank in ranks if not has_it[rank]]
        is_the_notebooks = lacking == ranks and self._host.screen.has_variable(name)
        may_come = options.background and self._host.runs.queue() and not is_the_notebooks
        if lacking and not may_come:
            raise (UnknownFunction if lacking == ranks else NbdistError)(
                f"There is no {name} on {name_ranks(lacking)}: define it in a %%distributed cell."
            )
        return _Call(function, None, options)

    def _prepare(
        self, sweep: Sweep, call: _Call, ranks: list[int]
    ) -> tuple[Tasks, Solo, m.MapNote]:
        """A round of the items that have neither a result nor a failure."""
        ticket, options = sweep.ticket, call.options
        tasks = Tasks(sweep.items, sweep.untried(), options.batch, call.packed)
        ticket.rounds += 1
        sweep.save()
        tasks.send_ahead(self._host, sweep, ranks, options.background)
        flags = bool(call.packed), options.batch is not None, options.keep_going
        job = m.MapItems(sweep.id, ticket.rounds, tasks.count, call.name, *flags)
        return tasks, Solo(job, keep_going=options.keep_going), m.MapNote(sweep.id, ticket.rounds)

    def _start_in_background(self, sweep: Sweep, call: _Call, ranks: list[int]) -> None:
        host = self._host
        members = {it.id: it for it in map(host.membership.member_of, ranks)}
        try:
            _, work, note = self._prepare(sweep, call, ranks)
            host.begin_in_background(work, ranks, note=note, title=f"%dist_map {call.name}")
        except BaseException:
            if not self._run_of(sweep):
                self.shelf.hand_over(sweep, sweep.size, may_get_more=False)
            raise
        # An answer comes after the job has arrived, so the lid may then close. The agents are
        # asked, because the first item may already have ended a rank.
        for member in members.values():
            host.messenger.ask_agent(member, m.ListResults(this_laptop()))

    def _run_here(self, sweep: Sweep, call: _Call, ranks: list[int]) -> None:
        progress, started = self._progress(sweep, f"Mapping {call.name}"), time.monotonic()
        lost = set[int]()
        trouble: Trouble = None
        try:
            while sweep.untried():
                tasks, work, note = self._prepare(sweep, call, ranks)
                with self._watching(sweep, note.round, progress, tasks) as watcher:
                    try:
                        self._host.run(work, ranks, attend=watcher.attend, note=note)
                    except NbdistError as error:
                        trouble = error
                    self._take_stock(watcher)
                # What a lost machine held, or had not yet sent, is left to those that ended well.
                ends = dict(watcher.run.execution.ends) if watcher.run else {}
                stayed = ends.keys() - self._host.membership.ranks_in("gone")
                well = [rank for rank in ranks if rank in stayed and not ends[rank].fault]
                lost.update(set(ranks) - stayed)
                has_failed = sweep.failures or any(end.is_cause for end in ends.values())
                if well in ([], ranks) or (has_failed and not call.options.keep_going):
                    break
                ranks = well
        except (NbdistError, KeyboardInterrupt) as error:
            trouble = _as_trouble(error)
        who = name_with_hosts(lost, self._host.membership.host_names)
        remark = f"{who} left, and the others took over." if lost else ""
        self._conclude(sweep, trouble, progress, time.monotonic() - started, remark)

    # Following and ending.

    def _progress(self, sweep: Sweep, what: str) -> ProgressPanel:
        progress = ProgressPanel(self._host.screen, what, "")
        progress.total, progress.name_total = sweep.ticket.count, lambda it: counted(it, "item")
        return progress

    @contextmanager
    def _watching(
        self, sweep: Sweep, round_number: int, progress: ProgressPanel, tasks: Tasks | None = None
    ) -> Iterator[RoundWatcher]:
        watcher = RoundWatcher(
            self._host, self._collector, sweep, round_number, progress.reach, tasks
        )
        with closing(watcher):
            self._watchers[sweep.id, round_number] = watcher
            try:
                yield watcher
            finally:
                del self._watchers[sweep.id, round_number]

    def _take_stock(self, watcher: RoundWatcher) -> None:
        """At a round's end. An item that ended its rank counts as failed."""
        sweep, run = watcher.sweep, watcher.run
        ends, deaths = (dict(run.execution.ends), dict(run.execution.deaths)) if run else ({}, {})
        for rank, end in ends.items():
            if end.fault and end.is_cause:
                sweep.faults[rank] = f"{end.fault.name}: {end.fault.message}"
        self._collector.catch_up()
        sweep.read()
        for rank, death in deaths.items():
            if death.crashed and (items := sweep.running.get((watcher.round, rank))):
                how = "was running when its rank ended, so no other rank was given it"
                sweep.failures.append(Failure(items, how, rank, f"it {death.how.split('. ')[0]}"))

    @contextmanager
    def _around_wait(self, note: m.MapNote, run: Run) -> Iterator[None]:
        sweep = self.shelf.find(note.sweep)
        if sweep is None or sweep.ticket.rounds != note.round:
            run.attend = lambda run: True
            with suppress(RemoteError):
                yield
            self._host.screen.say(
                f"Cell {run.cell.number} was part of a map. Its results were taken over."
            )
            return
        progress = self._progress(sweep, f"Mapping into {sweep.ticket.name}")
        was_stopped = run.stopping
        trouble: Trouble = None
        try:
            with self._watching(sweep, note.round, progress) as watcher:
                run.attend = watcher.attend
                try:
                    yield
                except NbdistError as error:
                    trouble = error
                finally:
                    run.attend = lambda run: False
                self._take_stock(watcher)
        except KeyboardInterrupt as error:
            trouble = _as_trouble(error)
        if (lost := _lost_ranks(run)) and sweep.untried():
            who = name_with_hosts(lost, self._host.membership.host_names)
            self._host.screen.say(f"The map lost {who}. Items taken there are left for --rest.")
        is_expected = was_stopped and not isinstance(trouble, Stopped)
        self._conclude(sweep, trouble, progress, is_expected=is_expected)

    def report_unattended(self) -> bool:
        """For `%dist_wait`: results that no cell leads to, as after a worker's restart."""
        self._host.check_open()
        if not (sweeps := [it for it in self.shelf.unused() if not self._run_of(it)]):
            return False
        self._collector.catch_up()
        has_news = False
        for sweep in reversed(sweeps):  # The latest keeps its name.
            if sweep.id not in self.shelf.sweeps or (size := sweep.size) == sweep.ticket.reported:
                continue
            if sweep.items and not size:  # It left the queue, which has said so.
                self.shelf.hand_over(sweep, 0, bool(self._collector.obstacles(sweep)))
                continue
            has_news, is_expected = True, sweep.ticket.reported >= 0 or not size
            is_expected |= bool(self._host.runs.awaiting_wait())  # An error would hide those.
            self._host.screen.say(f"From the disks, the map into `{sweep.ticket.name}`:")
            if size:
                self.shelf.spare_variable(sweep)
            self._conclude(sweep, None, self._progress(sweep, ""), is_expected=is_expected)
        return has_news

    def _conclude(
        self,
        sweep: Sweep,
        trouble: Trouble,
        progress: ProgressPanel,
        seconds: float | None = None,
        remark: str = "",
        is_expected: bool = False,
    ) -> None:
        """Set the variable. What is missing is an error, unless the user knows of it."""
        is_here = True
        if isinstance(trouble, Stopped):
            is_here = False
            with suppress(KeyboardInterrupt):
                is_here = self._collector.catch_up(_STOP_SECONDS)
        size = sweep.size
        sweep.read()
        away = [] if sweep.is_complete else self._collector.obstacles(sweep)
        away += [] if is_here else ["Not every machine has answered yet"]
        with held_interrupts:
            news = self.shelf.hand_over(sweep, size, may_get_more=bool(away))
        hosts = self._host.membership.host_names
        setbacks = [remark, *reporting.faults(sweep, hosts)] if sweep.is_complete else []
        lines = [reporting.summary(sweep, seconds), *setbacks, *news]
        error = None
        if not sweep.is_complete or (trouble and not isinstance(trouble, RemoteError)):
            error = reporting.error_for(sweep, trouble, hosts, away)
        sweep.items = ()
        if error and is_expected:
            lines.append(str(error))
        progress.finish("\n".join(filter(None, lines)))
        if error and not is_expected:
            raise error from None

    def secure_results(self) -> None:
        """Before machines leave the cluster."""
        sweeps = [it for it in self.shelf.sweeps.values() if it.ticket.reported < 0]
        if sweeps and not self._host.closed:
            self._collector.catch_up(_CLOSING_SECONDS)
            names = ", ".join(dict.fromkeys(f"`{it.ticket.name}`" for it in sweeps))
            self._host.screen.say(
                f"The finished results for {names} are kept on disk: %dist_wait fetches them, "
                "also in a later cluster."
            )


def _lost_ranks(run: Run) -> set[int]:
    ends = list(run.execution.ends.values())
    return set(run.execution.deaths).union(*(end.group.left_behind for end in ends))


def _as_trouble(error: NbdistError | KeyboardInterrupt) -> Trouble:
    if isinstance(error, NbdistError | Stopped):
        return error
    return Stopped("KeyboardInterrupt: stopped.")
