"""From a rank to the notebook."""

from nbdist.protocol.encoding import Request

POST_MORTEM = "%debug"  # The place of a claim after an error.


class ClaimDebugger(Request[int], tag="debugger.claim"):
    """Answered with the one rank that stops at `place` in this cell."""

    place: str
