"""From the notebook to all ranks."""

from nbdist.protocol.encoding import Job


class RunScript(Job[None], tag="scripts.run"):
    name: str
    source: str
    arguments: list[str]
