"""A machine's copies, as the notebook reaches them. They outlast its ranks."""

import os
from pathlib import Path
from typing import get_args

from nbdist.agent.agent_host import AgentHost
from nbdist.disk.paths import placed_name
from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share.carrying import Desk
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.ledger import ledger_file


def install(host: AgentHost) -> None:
    desks, aside = _Desks(host.folder), host.own_thread("share")
    host.serve(m.Open, desks.open, aside)
    host.serve(m.Close, lambda it: desks.close(it.share), aside)
    for form in get_args(m.CopyRequest):
        host.serve(form, desks.answer, aside)


def check_fit_to_share(folder: Path) -> None:
    """Where workers are often started. Tidying such files off the laptop would delete them here."""
    home, source = os.path.realpath(os.path.expanduser("~")), Path(__file__).resolve().parents[3]
    if Path(home).is_relative_to(folder) or folder == source:
        raise NbdistError(
            f"{folder} holds {'nbdist itself' if folder == source else 'a home folder'}, whose "
            "files would mix with the laptop's: share a folder by name, or start that worker with "
            "`--workdir` and a folder of its own."
        )


class _Desks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._desks: dict[str, Desk] = {}

    def open(self, request: m.Open) -> m.Site:
        # A link here may lead to a larger drive, as only this machine's owner can have made it.
        folder = Path(os.path.realpath(self._folder / placed_name(request.share)))
        check_fit_to_share(folder)
        ledger = ledger_file(folder, request.laptop)
        if request.must_be_ours and not ledger.exists() and any(folder.glob("*")):
            raise NbdistError(
                f"The ranks on the laptop would keep their copy in {folder}, which holds other "
                "files of yours: choose another name with --as."
            )
        earlier = self._desks.get(request.share)
        trusted = (
            request.resumed and earlier is not None and earlier.copy.site.ledger == str(ledger)
        )
        self.close(request.share)
        site = m.Site(request.share, str(folder), str(ledger), request.without)
        desk = self._desks[request.share] = Desk(Copy(site), lambda: None, guarded=False)
        desk.copy.open(lambda: None, laptop=False, trusted=trusted)
        desk.receiver.sweep()
        return site

    def close(self, share: str) -> None:
        if desk := self._desks.pop(share, None):
            desk.close()

    def answer(self, request: m.CopyRequest) -> object:
        if request.share not in self._desks:
            raise NbdistError(f"{request.share} is not shared here: run %dist_share again.")
        return self._desks[request.share](request)
