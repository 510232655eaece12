"""From the notebook to all ranks."""

from nbdist.protocol.encoding import Job


class Resync(Job[None], tag="resync.copy"):
    names: list[str]
    source: int
