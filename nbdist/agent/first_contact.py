"""Finding the notebook for the first time, and pairing with it if need be."""

import sys
import time
from collections.abc import Callable
from contextlib import closing

from nbdist.errors import NbdistError
from nbdist.net import keys, pairing
from nbdist.net.sockets import Answer, Line

_ATTEMPT_SECONDS = 3
_ABSENT = {
    Answer.REFUSED: "nothing listens there yet; run %dist_init --remote in the notebook",
    Answer.SILENT: "no answer; check the address, the network and the notebook's firewall",
}


def knock(address: str, port: int, notebook_key: bytes) -> Answer:
    """Whether the notebook that prints `port` has that key and knows this machine."""
    with closing(Line(address, port + 1, notebook_key, keys.identity())) as line:
        return line.answer(_ATTEMPT_SECONDS)


def find_notebook(
    address: str, port: int, code: str | None, host: str, say: Callable[[str], None]
) -> bytes:
    """Wait until the notebook lets this machine in. Returns the notebook's key."""
    told = ""
    while True:
        answer = Answer.WRONG_KEY
        for key in keys.notebook_keys(address):
            answer = knock(address, port, key)
            if answer is Answer.ADMITTED:
                return key
            if answer is not Answer.WRONG_KEY:
                break
        if answer not in _ABSENT:
            code = code or _ask_for_code(address)
            answer = pairing.pair(address, port, code, host, _ATTEMPT_SECONDS)
            if answer is Answer.ADMITTED:
                say("Paired. From now on this machine needs only the address.")
                continue
            if answer not in _ABSENT:
                raise NbdistError(explain_rejected_code(answer, f"{address}:{port}"))
        if told != _ABSENT[answer]:
            told = _ABSENT[answer]
            say(f"Waiting for the notebook at {address}:{port}: {told}.")
        time.sleep(0.5)


def explain_rejected_code(answer: Answer, endpoint: str) -> str:
    if answer is Answer.DENIED:
        return (
            f"That code has expired: the notebook at {endpoint} has stopped waiting for ranks. "
            "To add this machine, run %dist_shutdown and %dist_init with a larger --remote there."
        )
    return (
        f"The code is wrong or has expired, or {endpoint} is not an nbdist notebook: "
        "copy the line that %dist_init shows while it waits."
    )


def _ask_for_code(address: str) -> str:
    try:
        if sys.stdin is not None:
            print("Pairing code, as %dist_init shows it: ", end="", flush=True)
            return pairing.normalise_code(input())
    except (EOFError, OSError):
        print()
    raise NbdistError(
        f"This machine is not paired with the notebook at {address}: "
        "add --code with the code that %dist_init shows while it waits."
    )
