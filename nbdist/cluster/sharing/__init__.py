"""Moving values, files and checkpoints between the notebook and the ranks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbdist.cluster.member_link import Member
from nbdist.features.checkpoints.on_cluster import Collector
from nbdist.features.files.on_cluster import Files
from nbdist.protocol.transfers import DropValue, ResetFiles
from nbdist.ranks import RankSpec

if TYPE_CHECKING:
    from nbdist.cluster.session import Session


class Sharing:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._files = Files(session)
        self._collector = Collector(session, session.folder)
        session.hub.on_seated.append(self._clear_leftovers)

    def push(self, values: Mapping[str, Any], ranks: RankSpec, scatter: bool) -> None:
        from nbdist.features.values.on_cluster import (
            push,  # Imported late, to keep %dist_init quick.
        )

        push(self._session, values, ranks, scatter)

    def pull(self, name: str, ranks: RankSpec) -> Any:
        from nbdist.features.values.on_cluster import pull

        return pull(self._session, name, ranks)

    def upload(self, paths: Iterable[str | Path]) -> None:
        self._files.upload(list(paths))

    def download(self, path: str | Path, ranks: RankSpec, to: str | Path) -> None:
        self._files.download(path, ranks, to)

    def _clear_leftovers(self, member: Member) -> None:
        """An earlier notebook may have ended in the middle of a transfer."""
        self._session.hub.call_agent(member, ResetFiles()).cancel()
        if member.hello.held:
            self._session.hub.send(member.ranks, DropValue(None))
