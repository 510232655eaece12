"""Installing on every machine, and saying when the ranks' libraries differ."""

import functools
import json
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Member, MemberId
from nbdist.cluster.roster_events import Admit, RankEnded
from nbdist.errors import NbdistError, Stopped
from nbdist.features.install import differences
from nbdist.features.install import messages as m
from nbdist.features.install.choosing import is_machines_own
from nbdist.features.install.reading import read_wanted
from nbdist.machine import own_package
from nbdist.machine.packages import Package, installed_packages, modules_of, with_dependencies
from nbdist.net.dispatcher import Caller
from nbdist.output.merge import Bundle, label
from nbdist.output.screen import Panel
from nbdist.output.tables import table
from nbdist.ranks import format_ranks, group_equal, name_ranks
from nbdist.transfer.copying import new_transfer
from nbdist.wording import first_few

Seat = tuple[MemberId | None, int]  # It outlasts a rank's number.

_FRAME_SECONDS = 0.25
_STOPPED = (
    "KeyboardInterrupt: stopped. Each machine has either its old packages or all the new ones, "
    "and the ranks keep their variables."
)


def install(host: ClusterHost) -> "Packages":
    return Packages(host)


class Packages:
    def __init__(self, host: ClusterHost) -> None:
        self._host, self._messenger = host, host.messenger
        self._reports: dict[Seat, m.LibrariesInUse] = {}
        self._has_news = False
        self._said: set[object] = set()
        host.on(m.LibrariesInUse, self._on_report)
        host.listen(RankEnded, lambda it: self._reports.pop((it.member.id, it.slot), None))
        host.listen(Admit, self._on_seated)
        for hooks in (host.before_cell, host.during_cell, host.after_cell):
            hooks.append(self._say_news)

    def install(self, packages: Sequence[str], files: Sequence[str | Path]) -> None:
        if not packages and not files:
            self._list_differences()
            return
        wanted, lines = read_wanted(packages, files)
        # A running cell might import half of its modules from the old version.
        ranks, panel = self._host.select(None), self._host.screen.panel()
        machines, before = self._host.membership.machines, installed_packages()
        done: dict[int, m.Installed] = {}
        failures: list[str] = []
        try:
            # Local ranks use the notebook's packages, so the PCs follow what those get.
            for is_local in (True, False):
                members = [it for it in machines if it.ranks and it.local == is_local]
                self._install_on(members, wanted, panel, done, failures)
        except KeyboardInterrupt:
            panel.show(Bundle.of_text("Installing: not finished."))
            raise Stopped(_STOPPED) from None
        told = {rank: (differences.summary(it), *it.notes) for rank, it in done.items()}
        lines += [f"{label(who)} {line}" for who, text in group_equal(told) for line in text]
        panel.show(Bundle.of_text("\n".join(lines)))
        for line in [*self._restarts([it for it in ranks if it in done], done), *_stale(before)]:
            self._host.screen.say(line)
        if failures:
            raise NbdistError("\n".join(failures))

    def _install_on(
        self,
        members: list[Member],
        wanted: m.Wanted,
        panel: Panel,
        done: dict[int, m.Installed],
        failures: list[str],
    ) -> None:
        if not members:
            return
        with new_transfer(*map(self._messenger.to_agent, members)) as transfer:
            request = _request(transfer, wanted)
            answers = [self._messenger.call_agent(it, request) for it in members]
            pulse = self._progress(members, panel)
            for member, answer in zip(members, answers, strict=True):
                try:
                    result = self._messenger.wait(member.ranks[0], member, answer, math.inf, pulse)
                except NbdistError as error:
                    failures.append(str(error))
                else:
                    done.update(dict.fromkeys(member.ranks, result))

    def _progress(self, members: list[Member], panel: Panel) -> Callable[[], None]:
        asked: dict[tuple[int, ...], Future[str]] = {}
        steps: dict[tuple[int, ...], str] = {}
        next_frame = time.monotonic() + _FRAME_SECONDS

        def pulse() -> None:
            nonlocal next_frame
            if time.monotonic() < next_frame:
                return
            next_frame = time.monotonic() + _FRAME_SECONDS
            for member in members:
                if (answer := asked.get(member.ranks)) and not answer.done():
                    continue
                if answer and not answer.exception():
                    steps[member.ranks] = answer.result()
                asked[member.ranks] = self._messenger.call_agent(member, m.GetInstallProgress())
            if lines := [f"{label(ranks)} {step}…" for ranks, step in steps.items() if step]:
                panel.show(Bundle.of_text("\n".join(lines)))

        return pulse

    def _restarts(self, ranks: list[int], done: Mapping[int, m.Installed]) -> list[str]:
        answers: dict[int, Future[m.LibrariesChecked]] = {}
        for rank in ranks:
            new = [name for name, (old, _) in done[rank].changes.items() if not old]
            answers |= self._messenger.call([rank], m.CheckLibraries(new))
        checked = self._messenger.gather(answers)
        unaware = {rank: it.unaware for rank, it in checked.items() if it.unaware}
        lines = [self._restart_advice(again=bool(done))]
        if unaware:
            names = sorted({name for names in unaware.values() for name in names})
            lines.append(
                f"If {first_few(names)}, imported earlier on {name_ranks(unaware)}, does not find "
                f"a new package, run `%dist_restart --ranks {format_ranks(unaware)}`."
            )
        return list(filter(None, lines))

    def _list_differences(self) -> None:
        ranks = self._host.select(None, idle=False)
        checked = self._messenger.gather(self._messenger.call(ranks, m.CheckLibraries([])))
        installed = {rank: it.installed for rank, it in checked.items()}
        found = _differing(differences.as_if_imported(self._by_rank(), installed))
        advice = self._restart_advice(again=True)
        self._said.update(found)
        if not found:
            equal = "The libraries that the ranks have imported are at equal versions."
            self._host.screen.say(f"{equal}\n{advice}".strip())
            return
        ours = _published(installed_packages())
        rows = [
            (name, differences.name_versions(versions), ours.get(name, "none"))
            for name, versions in found.items()
        ]
        footer = f"To make them equal: {differences.equalizing_line(found, ours)}\n{advice}"
        self._host.screen.panel().show(
            table(("Package", "Versions", "Notebook"), rows, footer.strip())
        )

    def _on_seated(self, admit: Admit) -> None:
        if admit.member.hello.held:
            request = m.CheckLibraries([])
            self._host.later(0, lambda: self._messenger.send(admit.member.ranks, request))

    def _on_report(self, report: m.LibrariesInUse, caller: Caller) -> None:
        seat = self._host.membership.seats[caller.rank]
        self._reports[seat.member, seat.slot] = report
        self._has_news = True

    def _by_rank(self) -> dict[int, m.LibrariesInUse]:
        seats = enumerate(self._host.membership.seats)
        reports = {rank: self._reports.get((seat.member, seat.slot)) for rank, seat in seats}
        return {rank: report for rank, report in reports.items() if report}

    def _restart_advice(self, again: bool) -> str:
        seats, outdated = self._host.membership.seats, {}
        for rank, report in self._by_rank().items():
            facts = {(seats[rank].member, seats[rank].slot, *it) for it in report.outdated.items()}
            if again or not facts <= self._said:
                outdated[rank] = report.outdated
            self._said |= facts
        return differences.restart_advice(outdated)

    def _say_news(self, _: Sequence[int]) -> None:
        if not self._has_news:
            return
        self._has_news = False
        if found := {
            name: it for name, it in _differing(self._by_rank()).items() if name not in self._said
        }:
            self._said.update(found)
            self._host.screen.say(differences.warning(found, _published(installed_packages())))
        if advice := self._restart_advice(again=False):  # Another notebook installed it.
            self._host.screen.say(advice)


def _request(transfer: int, wanted: m.Wanted) -> m.InstallPackages:
    packages = installed_packages()
    needs = list(map(Requirement, wanted.requirements))
    for need in needs:
        # `pip freeze` writes where a package was built, which means nothing on another machine.
        if (need.url or "").startswith("file:") and canonicalize_name(need.name) in packages:
            need.url = None
    followed = with_dependencies(needs, packages, lambda name: not is_machines_own(name))
    versions = _published(packages)
    notebook = m.NotebookVersions(
        versions,
        sorted({name for name, _ in followed}),
        sorted(packages.keys() - versions),
        [name for name, it in packages.items() if "-none-any" not in it.read("WHEEL")],
    )
    return m.InstallPackages(
        transfer, replace(wanted, requirements=list(map(str, needs))), notebook
    )


def _published(packages: Mapping[str, Package]) -> dict[str, str]:
    """The versions of those that an index can be expected to have."""
    return {
        name: it.version.partition("+")[0]
        for name, it in packages.items()
        if not json.loads(it.read("direct_url.json") or "{}").keys() & {"dir_info", "vcs_info"}
        or it.read("INSTALLER").strip() == "conda"  # Its packages name their build folder.
    }


def _differing(reports: Mapping[int, m.LibrariesInUse]) -> differences.Differences:
    # Usually nothing differs, and then the slow `_own_needs` is spared.
    return differences.differing(reports, ()) and differences.differing(reports, _own_needs())


@functools.cache
def _own_needs() -> frozenset[str]:
    """What nbdist and torch import for themselves."""
    needs = map(Requirement, own_package.requirements())
    return frozenset(name for name, _ in with_dependencies(needs, installed_packages()))


def _stale(before: Mapping[str, Package]) -> list[str]:
    now = installed_packages()
    names = [
        name
        for name, old in before.items()
        if (new := now.get(name, old)).version != old.version
        if any(module in sys.modules for module in modules_of(new))
    ]
    text = f"The notebook itself has the old {first_few(names)} loaded, until its kernel restarts."
    return [text] if names else []
