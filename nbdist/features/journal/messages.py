"""From the notebook to a rank."""

from nbdist.protocol.encoding import Job, Request
from nbdist.protocol.reports import Journal


class GetJournal(Request[Journal | None], tag="journal.get"):
    """None if the rank has dropped that cell's journal."""

    cell: int


class RunApart(Job[None], tag="journal.run_apart"):
    """Run code with a rank's usual names, and none of the user's variables."""

    source: str
