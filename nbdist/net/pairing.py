"""Swapping lasting keys, over a connection whose own keys both come from a short-lived code.

The exchange is frozen, since a worker must pair before it can be updated.
"""

import hashlib
import secrets
from collections.abc import Callable
from contextlib import closing
from typing import Annotated

import msgspec
import zmq
from msgspec import Meta, Struct
from zmq.utils import z85

from nbdist.errors import NbdistError
from nbdist.net import keys
from nbdist.net.keys import KeyPair
from nbdist.net.loop import Loop
from nbdist.net.sockets import ClientSocket, DialResult, ServerSocket
from nbdist.protocol import frames
from nbdist.protocol.text import encode_escaping
from nbdist.protocol.updates import FROZEN

_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's: 5 bits each, no look-alikes.
_LENGTH = 12


class _Introduction(Struct):
    key: Annotated[bytes, Meta(min_length=40, max_length=40)]
    host: frames.Name = ""


def new_code() -> str:
    code = "".join(secrets.choice(_ALPHABET) for _ in range(_LENGTH))
    return "-".join(code[start : start + 4] for start in range(0, _LENGTH, 4))


def normalise_code(typed: str) -> str:
    code = "".join(filter(str.isalnum, typed.upper())).translate(str.maketrans("OIL", "011"))
    if len(code) != _LENGTH or not set(code) <= set(_ALPHABET):
        raise NbdistError(
            "That is not a pairing code: copy the 12 letters and digits that %dist_init shows, "
            "such as K7QM-2XPD-9F4T."
        )
    return code


def _derive(code: str) -> tuple[KeyPair, KeyPair]:
    """The notebook's and the worker's keys for this code."""
    material = hashlib.scrypt(
        normalise_code(code).encode(), salt=b"nbdist pairing", n=2**14, r=8, p=1, dklen=64
    )
    notebook, worker = (z85.encode(half) for half in (material[:32], material[32:]))
    return KeyPair.from_secret(notebook), KeyPair.from_secret(worker)


class Invitation:
    """The notebook's side. Once expired it stays open, only to turn its code away."""

    def __init__(self, loop: Loop, address: str, port: int, lasting_key: bytes) -> None:
        self.code = new_code()
        self.expired = False
        # It is given that worker's protocol, key and host name.
        self.on_other_release: Callable[[bytes, bytes, str], object] = lambda *_: None
        self._lasting_key = lasting_key
        ours, theirs = _derive(self.code)

        def admits(key: bytes) -> bool:
            return key == theirs.public and not self.expired

        self._socket = ServerSocket(
            loop, address, port, ours, admits, self._introduce, max_frame=8192
        )

    def close(self) -> None:
        self._socket.close()

    def _introduce(self, sender: bytes, key: bytes, parts: list[zmq.Frame]) -> None:
        try:
            worker = msgspec.msgpack.decode(parts[-1].buffer, type=_Introduction)
        except msgspec.DecodeError:
            worker = None
        if worker is None or parts[0].bytes != FROZEN:
            if worker:
                self.on_other_release(parts[0].bytes, worker.key, worker.host)
            self._socket.send(sender, [frames.PROTOCOL])
        elif not self.expired:
            keys.remember_worker(worker.key, worker.host)
            ours = msgspec.msgpack.encode(_Introduction(self._lasting_key))
            self._socket.send(sender, [FROZEN, ours])


def pair(address: str, port: int, code: str, host: str, timeout: float = 5) -> DialResult:
    """The worker's side: one attempt. If ADMITTED, each side has stored the other's key."""
    theirs, ours = _derive(code)
    introduction = encode_escaping(_Introduction(keys.identity().public, host))
    with closing(ClientSocket(address, port, theirs.public, ours)) as client:
        if (answer := client.answer(timeout)) is not DialResult.ADMITTED:
            return answer
        reply = client.ask([FROZEN, introduction], timeout)
    if reply is None:
        return DialResult.SILENT
    if reply[0].bytes != FROZEN:
        raise NbdistError(str(frames.OtherProtocol(reply[0].bytes)))
    notebook = msgspec.msgpack.decode(reply[-1].buffer, type=_Introduction)
    keys.remember_notebook(notebook.key, address)
    return DialResult.ADMITTED
