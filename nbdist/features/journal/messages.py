"""From the notebook to a rank."""

from nbdist.protocol.encoding import Job, Request
from nbdist.protocol.reports import Journal


class GetJournal(Request[Journal | None], tag="journal.get"):
    """Answered with that cell's `Journal`, or None if the rank no longer has it."""

    cell: int


class RunApart(Job[None], tag="journal.run_apart"):
    """Run code with a rank's usual names, and none of the user's variables."""

    source: str
