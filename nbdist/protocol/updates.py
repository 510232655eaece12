"""How a worker gets its notebook's nbdist. Frozen: a worker is never upgraded itself.

On the link's port, the worker sends [FROZEN, CodeRequest], and the notebook answers with
[FROZEN, CodeOffer, a zip of its package]. The zip is empty if the worker has that digest.
"""

from typing import Annotated

from msgspec import Meta, Struct

from nbdist.protocol.frames import Name

FROZEN = b"nbdist-worker/1"  # In place of a frame's protocol, here and in pairing.

Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]


class CodeRequest(Struct, tag="code_request"):
    have: list[str]  # Digests.
    problem: Name = ""  # Why the code that it was last sent does not run.


class CodeOffer(Struct, tag="code_offer"):
    digest: Digest
    requirements: list[str]
    notebook: Name  # Which one is at this port. Empty if its user named the port.
