"""A notebook's unfinished sweeps, and the variables that take their results.

A sweep's files are removed only once its results are in a variable.
"""

import contextlib
import itertools
import secrets
import time
from collections.abc import MutableMapping
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import NbdistError
from nbdist.features.map import folders
from nbdist.features.map.collecting import Collector
from nbdist.features.map.reporting import line_for_the_rest
from nbdist.features.map.sweep import Sweep, SweepTicket, has_ticket, this_laptop, unheld_tickets
from nbdist.wording import counted


class Shelf:
    def __init__(self, host: ClusterHost, notebook: str) -> None:
        self.variables: MutableMapping[str, Any] = {}
        self.sweeps: dict[str, Sweep] = {}  # The oldest first.
        self.collector = Collector(host, self.sweeps)
        self._host, self._notebook = host, notebook
        self._finished: dict[str, str] = {}  # By variable: the fingerprint of its items.
        host.on_close(self._let_go)
        with contextlib.suppress(NbdistError):  # An unwritable folder matters only to a map.
            for ticket in unheld_tickets():
                if ticket.notebook == notebook and self._adopt(ticket).ticket.reported < 0:
                    host.notices.append(
                        f"A map into `{ticket.name}` was under way: %dist_wait sets the variable."
                    )

    def _adopt(self, ticket: SweepTicket, is_in_use: bool = False) -> Sweep:
        ticket.notebook = self._notebook
        (sweep := Sweep(ticket)).save()
        sweep.is_in_use = is_in_use
        self.sweeps[sweep.id] = sweep
        self.collector.ring()
        return sweep

    def _let_go(self) -> None:
        for sweep in self.sweeps.values():
            with contextlib.suppress(NbdistError):  # It is free anyway once this process ends.
                if has_ticket(sweep.id):
                    sweep.save(is_held=False)

    def find(self, sweep: str) -> Sweep | None:
        """Also one from before the notebook was renamed."""
        tickets = (ticket for ticket in unheld_tickets() if ticket.sweep == sweep)
        return self.sweeps.get(sweep) or next(map(self._adopt, tickets), None)

    def unused(self) -> list[Sweep]:
        return [sweep for sweep in list(self.sweeps.values()) if not sweep.is_in_use]

    def named(self, name: str) -> list[Sweep]:
        return [sweep for sweep in self.unused() if sweep.ticket.name == name]

    def add(self, name: str, count: int, fingerprint: str) -> Sweep:
        for earlier in self._read(name):
            if earlier.results:
                self._host.screen.say(
                    f"An earlier map into `{name}` has {len(earlier.results):,} of its "
                    f"{counted(earlier.ticket.count, 'result')}, and --rest would finish it. "
                    "This one starts afresh, and those move to another variable."
                )
        for orphan in itertools.filterfalse(has_ticket, folders.sweeps_of(laptop := this_laptop())):
            folders.remove(orphan)
        sweep = f"{laptop}-{secrets.token_hex(6)}"
        ticket = SweepTicket(sweep, self._notebook, name, count, fingerprint, time.time())
        return self._adopt(ticket, is_in_use=True)

    def to_finish(self, name: str, count: int, fingerprint: str) -> Sweep | None:
        """The sweep that `--rest` means. None if that is finished."""
        sweeps = self._read(name)
        if matching := [it for it in sweeps if it.ticket.fingerprint == fingerprint]:
            # A line that was run again by mistake, and stopped with no result, does not count.
            alike = [it for it in matching if it.ticket.function == matching[-1].ticket.function]
            sweep = max(reversed(alike), key=lambda it: bool(it.results))
            sweep.begin_again()
            return sweep
        if self._finished.get(name) == fingerprint and name in self.variables:
            return None
        if not sweeps:
            raise NbdistError(
                f"There is no unfinished map into `{name}`: name its variable with --as, or leave "
                "out --rest to start one."
            )
        first = sweeps[-1].ticket.count
        how = "their values or order" if first == count else f"{count:,} now, and {first:,} then"
        raise NbdistError(
            f"These are not the items of the unfinished map into `{name}` ({how}), so nothing "
            "ran. Give all the same items in the same order, or leave out --rest."
        )

    def _read(self, name: str) -> list[Sweep]:
        """The sweeps of that name, with all their results that are in reach."""
        if sweeps := self.named(name):
            self.collector.catch_up()
        for sweep in sweeps:
            sweep.read()
        return sweeps

    def hand_over(self, sweep: Sweep, size: int, may_get_more: bool) -> list[str]:
        """Set its variable, from `size` bytes of results. Says what became of the old value."""
        ticket, lines = sweep.ticket, []
        folders.remove_tasks(sweep.folder)
        self.collector.remove_tasks(sweep)
        has_value = bool(sweep.results) or sweep.is_complete
        for other in self.named(ticket.name):
            if other.ticket.started < ticket.started and (has_value or not other.size):
                lines += self._set_aside(other, has_value)
        if has_value:
            old, is_new = self.variables.get(ticket.name), not ticket.was_set
            if ticket.line and is_new and not lines and isinstance(old, list) and old:
                lines.append(f"These replace the {counted(len(old), 'value')} in `{ticket.name}`.")
            self._set_variable(sweep)
            ticket.was_set = True
            self._finished.pop(ticket.name, None)
        ticket.reported = size
        if sweep.results and not sweep.is_complete:
            sweep.save()
        else:
            self._release(sweep, may_get_more)
        return lines

    def spare_variable(self, sweep: Sweep) -> None:
        """For results that nobody asked for: the user may have another use for the name by now."""
        name = sweep.ticket.name
        if name in self.variables and id(self.variables[name]) != sweep.value_id:
            other = sweep.ticket.name = self._other_name(name)
            self._host.screen.say(f"`{name}` has another value now, so the map takes `{other}`.")

    def _set_variable(self, sweep: Sweep) -> None:
        self.variables[sweep.ticket.name] = value = sweep.as_list()
        sweep.value_id = id(value)

    def _other_name(self, name: str) -> str:
        names = (f"{name}_earlier{number if number > 1 else ''}" for number in itertools.count(1))
        return next(it for it in names if it not in self.variables and not self.named(it))

    def _set_aside(self, sweep: Sweep, loses_name: bool) -> list[str]:
        size, name = sweep.size, sweep.ticket.name
        sweep.read()
        may_get_more = bool(self.collector.obstacles(sweep)) or sweep.has_unreadable
        if not (sweep.results or may_get_more):
            self._drop(sweep)
        if sweep.id not in self.sweeps or not loses_name:
            return []
        other = self._other_name(name)
        sweep.ticket.name, sweep.ticket.reported, lines = other, size, []
        if sweep.results:
            self._set_variable(sweep)
            lines.append(
                f"The {counted(len(sweep.results), 'result')} of the earlier map into `{name}`: "
                f"now in `{other}`."
            )
            if not sweep.is_complete:
                lines[0] += f" To finish that map: {line_for_the_rest(sweep, other)}"
        elif sweep.has_unreadable:
            lines.append(
                f"The earlier map into `{name}` has results on disk. To finish that map: "
                f"{line_for_the_rest(sweep, other)}"
            )
        self._release(sweep, may_get_more)
        return lines

    def _release(self, sweep: Sweep, may_get_more: bool) -> None:
        """Its files go, unless they or a machine may have more for it. `--rest` still knows it."""
        if sweep.is_complete:
            self._finished[sweep.ticket.name] = sweep.ticket.fingerprint
            self._drop(sweep)
        elif may_get_more or sweep.has_unreadable:
            sweep.save()
        else:
            sweep.remove()
            sweep.ticket.reported = 0
            self.collector.ring()

    def _drop(self, sweep: Sweep) -> None:
        sweep.remove()
        del self.sweeps[sweep.id]
        self.collector.ring()
