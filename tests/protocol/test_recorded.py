"""Machines upgrade one at a time, so the wire changes only together with its version."""

from collections import Counter
from typing import get_args

import pytest

from nbdist.group.rules import messages as mesh
from nbdist.group.transport.mesh_delivery import decode_frame
from nbdist.protocol import encoding, frames
from tests.protocol.recording import (
    COMMAND,
    RECORDED,
    on_the_wire,
    recordings,
    sample,
    tagged_forms,
)

CURRENT = recordings()
FORMS = tagged_forms()
HEADERS, MESH = FORMS[frames.__name__], FORMS[mesh.__name__]
MESSAGES = [it for forms in FORMS.values() for it in forms if issubclass(it, encoding.Message)]


@pytest.mark.parametrize("name", sorted({*CURRENT, *(it.name for it in RECORDED.glob("*.txt"))}))
def test_the_wire_is_as_recorded(name):
    path = RECORDED / name
    version = "MESH_PROTOCOL" if name.startswith("group.") else "PROTOCOL"

    assert CURRENT.get(name, "") == (path.read_text(encoding="utf-8") if path.exists() else ""), (
        f"The wire format differs from {name}. If you meant that, raise {version} (unless its "
        f"number has never been released), and run `{COMMAND}`."
    )


@pytest.mark.parametrize("forms", [HEADERS, MESH, MESSAGES], ids=["headers", "mesh", "messages"])
def test_no_tag_means_two_things(forms):
    tags = Counter([*map(encoding.tag_of, forms), encoding.REPLY, encoding.FAILURE])

    assert [tag for tag, count in tags.items() if count > 1] == []


def test_every_message_has_a_tag_of_its_own_and_is_recorded():
    def descendants(form):
        return {it for child in form.__subclasses__() for it in (child, *descendants(child))}

    ours = {it for it in descendants(encoding.Message) if it.__module__.startswith("nbdist.")}

    assert ours - {encoding.Request, encoding.Job} == set(MESSAGES)
    assert set(get_args(frames.Header)) == set(HEADERS)
    assert set(get_args(mesh.Message)) == set(MESH)


def test_what_is_sent_reads_back():
    for form in MESSAGES:
        assert encoding.unpack(on_the_wire(form)).read(form) == sample(form)
    for form in HEADERS:
        assert frames.decode([frames.PROTOCOL, on_the_wire(form), b""]) == (3, sample(form), b"")
    for form in MESH:
        assert decode_frame(on_the_wire(form)) == (1, 0, sample(form))
