"""A machine's copies, as the notebook reaches them. They outlast its ranks."""

import os
from pathlib import Path
from typing import get_args

from nbdist.agent.agent_host import AgentHost
from nbdist.disk.paths import placed_name
from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.ledger import ledger_file
from nbdist.features.share.replica import Replica
from nbdist.protocol.text import escaped
from nbdist.transfer.table import Executor


def install(host: AgentHost) -> None:
    aside = host.own_thread("share")
    replicas = _Replicas(host, aside)
    host.serve(m.Open, replicas.open, aside)
    host.serve(m.Close, lambda it: replicas.close(it.share), aside)
    for form in get_args(m.CopyRequest):
        host.serve(form, replicas.answer, aside)


def check_fit_to_share(folder: Path) -> None:
    """Where workers are often started. Tidying such files off the laptop would delete them here."""
    home = os.path.realpath(os.path.expanduser("~"))
    is_clone = (folder / "nbdist" / "cli.py").exists()  # Even if this code is an update's.
    if Path(home).is_relative_to(folder) or is_clone:
        raise NbdistError(
            f"{folder} holds {'nbdist itself' if is_clone else 'a home folder'}, whose "
            "files would mix with the laptop's: share a folder by name, or start that worker with "
            "`--workdir` and a folder of its own."
        )


class _Replicas:
    def __init__(self, host: AgentHost, aside: Executor) -> None:
        self._folder, self._transfers, self._aside = host.folder, host.transfers, aside
        self._host = host
        self._replicas: dict[str, Replica] = {}

    def open(self, request: m.Open) -> m.Site:
        # A link here may lead to a larger drive, as only this machine's owner can have made it.
        folder = Path(os.path.realpath(self._folder / placed_name(request.share)))
        check_fit_to_share(folder)
        self._check_is_ours_alone(folder, request.laptop)
        ledger = ledger_file(folder, request.laptop)
        if request.must_be_ours and not ledger.exists() and any(folder.glob("*")):
            raise NbdistError(
                f"The ranks on the laptop would keep their copy in {folder}, which holds other "
                "files of yours: choose another name with --as."
            )
        earlier = self._replicas.get(request.share)
        trusted = (
            request.resumed and earlier is not None and earlier.copy.site.ledger == str(ledger)
        )
        self.close(request.share)
        site = m.Site(request.share, str(folder), str(ledger), request.without)
        replica = self._replicas[request.share] = Replica(
            Copy(site), lambda: None, guarded=False, transfers=self._transfers, executor=self._aside
        )
        self._host.shares = self._host.shares | {escaped(str(folder)): request.laptop}
        replica.copy.open(lambda: None, laptop=False, trusted=trusted)
        replica.receiver.sweep()
        return site

    def close(self, share: str) -> None:
        if replica := self._replicas.pop(share, None):
            replica.close()
            folder = escaped(replica.copy.site.folder)
            self._host.shares = {it: to for it, to in self._host.shares.items() if it != folder}

    def _check_is_ours_alone(self, folder: Path, laptop: str) -> None:
        """Or two projects' files would mix, and one's deletions would reach the other."""
        ours = Path(escaped(str(folder)))
        for other in self._host.other_agents:
            for theirs, their_laptop in other.shares:
                overlap = ours.is_relative_to(theirs) or Path(theirs).is_relative_to(ours)
                if overlap and (theirs, their_laptop) != (str(ours), laptop):
                    raise NbdistError(
                        f"Another notebook shares {theirs} with a different folder of its own: "
                        "choose another name with --as, or end that notebook's ranks."
                    )

    def answer(self, request: m.CopyRequest) -> object:
        if request.share not in self._replicas:
            raise NbdistError(f"{request.share} is not shared here: run %dist_share again.")
        return self._replicas[request.share](request)
