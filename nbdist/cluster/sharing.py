from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbdist.cluster.session import Session


class Sharing:
    def __init__(self, session: "Session") -> None:
        self._session = session
