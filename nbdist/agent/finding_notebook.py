"""Finding the notebook for the first time, and pairing with it if need be."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from nbdist.errors import NbdistError
from nbdist.machine.addresses import address_towards, is_local_name
from nbdist.machine.firewall import port_advice
from nbdist.net import discovery, keys, pairing
from nbdist.net.sockets import ClientSocket, DialResult, is_mute, listening
from nbdist.protocol.frames import port_range, ports_served_with

MUTE = "accepts connections and then says nothing, as a firewall such as macOS's makes it do"

# Between two tries of the laptop's ports. The longer one keeps an idle worker cheap.
ROUND_SECONDS, IDLE_ROUND_SECONDS = 0.5, 1.0
EAGER_SECONDS = 20  # Someone may be watching a worker for so long after its start.

_ATTEMPT_SECONDS = 3
_ABSENT = {
    DialResult.REFUSED: "nothing listens there yet; run %dist_init --remote in the notebook.",
    DialResult.SILENT: "no answer; check the address, the network and the notebook's firewall.",
}
_TYPE_THE_ADDRESS = (
    "If %dist_init is waiting already, this network hides it: type the line with the address."
)


class NotebookAddress(NamedTuple):
    address: str
    port: int
    key: bytes


def try_to_connect(address: str, port: int, notebook_key: bytes) -> DialResult:
    """Whether the notebook that prints `port` has that key and knows this machine."""
    with closing(ClientSocket(address, port + 1, notebook_key, keys.identity())) as client:
        return client.answer(_ATTEMPT_SECONDS)


def find_notebook(
    endpoint: tuple[str, int] | None, code: str | None, host: str, say: Callable[[str], None]
) -> NotebookAddress:
    """Wait until a notebook lets this machine in: the one at `endpoint`, or any on the LAN."""
    search = _Search(code, host, say)
    told: set[str] = set()
    began = time.monotonic()
    while True:
        for outcome in search.at(*endpoint) if endpoint else search.anywhere():
            if isinstance(outcome, NotebookAddress):
                return outcome
            if outcome not in told:
                told.add(outcome)
                say(outcome)
        is_idle = time.monotonic() - began > EAGER_SECONDS
        if endpoint and not is_local_name(endpoint[0]):
            if found := search.await_a_listener(*endpoint, is_idle):
                return found
        else:
            time.sleep(discovery.IDLE_PAUSE_SECONDS if is_idle else ROUND_SECONDS)


class _Search:
    """Each public method makes one round, and yields the notebook or what stands in the way."""

    def __init__(self, code: str | None, host: str, say: Callable[[str], None]) -> None:
        self._code, self._host, self._say = code, host, say

    def at(self, typed: str, port: int) -> Iterator[NotebookAddress | str]:
        addresses = discovery.resolve(typed) if is_local_name(typed) else [typed]
        if not addresses:
            yield f"Waiting for {typed}: no machine answers to that name. {_TYPE_THE_ADDRESS}"
        for address in addresses:
            answer, key = self._try_to_connect(address, port, keys.notebook_keys(address))
            if answer not in (DialResult.ADMITTED, *_ABSENT) and not is_mute(
                address, port, _ATTEMPT_SECONDS
            ):
                self._code = self._code or _ask_for_code(f"the notebook at {typed}")
                answer, key = self._pair(address, port, self._code)
            if answer is DialResult.ADMITTED:
                yield NotebookAddress(address, port, key)
            elif is_local_name(typed) and (other := self._beside(address, port)[1]):
                yield other
            elif obstacle := _obstacle(answer, address, port):
                yield obstacle
            else:
                raise NbdistError(explain_rejected_code(answer, f"{typed}:{port}"))

    def await_a_listener(self, address: str, port: int, is_idle: bool) -> NotebookAddress | None:
        """A cheap wait. None when `port` itself is worth another round."""
        for _ in range(round(EAGER_SECONDS / ROUND_SECONDS)):
            time.sleep(IDLE_ROUND_SECONDS if is_idle else ROUND_SECONDS)
            is_open, other = self._beside(address, port)
            if is_open or other:
                return other
        return None

    def _beside(self, address: str, port: int) -> tuple[bool, NotebookAddress | None]:
        """Whether `port` is open, and a paired notebook at another port that goes with it."""
        found = listening([(address, it + 1) for it in ports_served_with(port)])
        for other in sorted(it - 1 for _, it in found if it != port + 1):
            answer, key = self._try_to_connect(address, other, keys.notebook_keys(address))
            if answer is DialResult.ADMITTED:
                return False, NotebookAddress(address, other, key)
        return (address, port + 1) in found, None

    def anywhere(self) -> Iterator[NotebookAddress | str]:
        known = {discovery.fingerprint(key): key for key in keys.notebook_keys("")}
        if not known:
            self._code = self._code or _ask_for_code("any notebook")
        found = [(it, address) for it in discovery.look() for address in it.addresses]
        if not found:
            yield f"Looking for a notebook that runs %dist_init --remote. {_TYPE_THE_ADDRESS}"
        answers = {}
        if self._code:  # First, as it says which of several notebooks is meant.
            for announcement, address in found:
                answer, key = self._pair(address, announcement.port, self._code)
                if answer is DialResult.ADMITTED:
                    yield NotebookAddress(address, announcement.port, key)
                answers[address, announcement.port] = answer
        for announcement, address in found:
            answer = answers.get((address, announcement.port), DialResult.WRONG_KEY)
            if answer not in _ABSENT and announcement.fingerprint in known:
                answer, key = self._try_to_connect(
                    address, announcement.port, [known[announcement.fingerprint]]
                )
                if answer is DialResult.ADMITTED:
                    yield NotebookAddress(address, announcement.port, key)
            advice = "the code is wrong or has expired" if self._code else "add --code"
            yield _obstacle(answer, address, announcement.port) or (
                f"The notebook on {announcement.host} does not know this machine: {advice}. "
                "Still looking for another."
            )

    def _try_to_connect(
        self, address: str, port: int, known: list[bytes]
    ) -> tuple[DialResult, bytes]:
        for key in known:
            if (answer := try_to_connect(address, port, key)) is not DialResult.WRONG_KEY:
                return answer, key
        return DialResult.WRONG_KEY, b""

    def _pair(self, address: str, port: int, code: str) -> tuple[DialResult, bytes]:
        answer = pairing.pair(address, port, code, self._host, _ATTEMPT_SECONDS)
        if answer is not DialResult.ADMITTED:
            return answer, b""
        self._say("Paired. From now on this machine needs no code.")
        return self._try_to_connect(address, port, keys.notebook_keys(address))


def _obstacle(answer: DialResult, address: str, port: int) -> str:
    """Empty if a notebook itself gave that answer."""
    waiting = f"Waiting for the notebook at {address}:{port}:"
    if answer in (DialResult.SILENT, DialResult.WRONG_KEY) and is_mute(
        address, port, _ATTEMPT_SECONDS
    ):
        commands = port_advice(address_towards(address), *port_range(port))
        return f"{waiting} it {MUTE}. If the address is right, run on that machine:\n{commands}"
    return f"{waiting} {_ABSENT[answer]}" if answer in _ABSENT else ""


def explain_rejected_code(answer: DialResult, endpoint: str) -> str:
    if answer is DialResult.DENIED:
        return (
            f"That code has expired: the notebook at {endpoint} has stopped waiting for ranks. "
            "To add this machine, run %dist_init with a larger --remote there."
        )
    return (
        f"The code is wrong or has expired, or {endpoint} is not an nbdist notebook: "
        "copy the line that %dist_init shows while it waits."
    )


def _ask_for_code(notebook: str) -> str:
    try:
        if sys.stdin is not None:
            print("Pairing code, as %dist_init shows it: ", end="", flush=True)
            return pairing.normalise_code(input())
    except (EOFError, OSError):
        print()
    raise NbdistError(
        f"This machine is not paired with {notebook}: "
        "add --code with the code that %dist_init shows while it waits."
    )
