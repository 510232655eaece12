"""From the notebook to all ranks."""

from nbdist.protocol.encoding import Job


class Resync(Job[int], tag="resync.copy"):
    """Returns the source: unless one is given, the lowest rank that has all the names."""

    names: list[str]
    source: int | None
