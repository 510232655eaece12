"""From the notebook to a rank."""

from msgspec import Struct

from nbdist.protocol.encoding import Request


class Suggestion(Struct, array_like=True):
    start: int
    end: int
    text: str
    type: str
    signature: str


class Complete(Request[list[Suggestion]], tag="completion.complete"):
    code: str
    cursor: int


class Inspect(Request[dict[str, str]], tag="completion.inspect"):
    """Answered with the help for the name at the cursor, by MIME type."""

    code: str
    cursor: int
    detail: int
