"""Messages as bytes. Every message has a fixed tag, and every request names its reply's type.

    class GetLoad(Request[list[Load]], tag="agent.load"): ...

Tags and field names are the wire format: class and module names are not.
"""

import functools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct

from nbdist.errors import NbdistError, describe
from nbdist.protocol.frames import MAX_FRAME_BYTES
from nbdist.protocol.text import encode_escaping
from nbdist.wording import name_size

R = TypeVar("R")

REPLY, FAILURE = "reply", "failure"
_MAX_PACKET_BYTES = MAX_FRAME_BYTES - 1024  # Encryption adds a little.


class Message(Struct):
    """Sent with no answer in mind."""


class Request(Message, Generic[R]):
    """Answered with an R, or with a failure."""


class Job(Request[R]):
    """Run by the ranks as a cell is: it prints, uses the group, and can be stopped."""


class Unreadable(NbdistError):
    """A message is not of the form that its tag promises."""


class Packet(Struct, array_like=True):
    tag: str
    body: Raw
    slots: tuple[int, ...]  # The machine's ranks that it is for, or from. None: the agent itself.
    call: int  # Not zero when an answer is due, and in that answer.

    def read(self, form: type[R]) -> R:
        try:
            return msgspec.msgpack.decode(self.body, type=form)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Unreadable(
                f"A message ({getattr(form, '__name__', self.tag)}) could not be read ({error}): "
                "install one nbdist release everywhere."
            ) from None


unpack = msgspec.msgpack.Decoder(Packet).decode


def tag_of(form: type[Message]) -> str:
    tag = form.__struct_config__.tag
    assert isinstance(tag, str), f"{form.__name__} needs a tag."
    return tag


@functools.cache
def reply_type(form: type[Request[Any]]) -> Any:
    return get_args(form.__orig_bases__[0])[0]  # type: ignore[attr-defined]


def pack(message: Message, slots: Sequence[int] = (), call: int = 0, exact: bool = False) -> bytes:
    """With `exact`, text that cannot travel is refused, not escaped: for what the user typed."""
    return pack_as(tag_of(type(message)), message, slots, call, exact)


def pack_as(tag: str, body: object, slots: Sequence[int], call: int, exact: bool = False) -> bytes:
    """Every message passes here. An oversized one would close its link, and be resent for ever."""
    try:
        payload = (msgspec.msgpack.encode if exact else encode_escaping)((tag, body, slots, call))
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 20, 0) : error.start + 20]
        raise NbdistError(
            f"The text {around!r} cannot be sent, as {error.object[error.start]!r} is only half "
            "of a character (a lone surrogate): delete it, or type it again."
        ) from None
    except (msgspec.EncodeError, TypeError, OverflowError, RecursionError) as error:
        raise NbdistError(
            f"A message ({tag}) cannot be sent ({describe(error)}): use plainer values."
        ) from None
    if len(payload) > _MAX_PACKET_BYTES:
        raise NbdistError(
            f"That is too large to send at once ({name_size(len(payload))}; it must be under "
            f"{name_size(MAX_FRAME_BYTES)}): move data with %dist_push, %dist_pull or a collective."
        )
    return payload
