"""From the notebook to a rank."""

from nbdist.protocol.encoding import Job, Request
from nbdist.protocol.reports import Timeline


class GetTimeline(Request[Timeline | None], tag="timeline.get"):
    """None if the rank has dropped that cell's timeline."""

    cell: int


class RunApart(Job[None], tag="timeline.run_apart"):
    """Run code with a rank's usual names, and none of the user's variables."""

    source: str
