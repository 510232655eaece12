"""Which port a notebook takes, and whose agents and checkpoints it accepts."""

import pytest

from nbdist.cluster.ports import PortRecord, choices
from nbdist.cluster.updates import DIGEST, Updates
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.protocol.frames import AUTOMATIC_PORTS, Held, Hello, Host, ports_served_with

FIRST, SECOND, THIRD = AUTOMATIC_PORTS[:3]


def record(path, kernel="", used=0):
    return PortRecord(path, path, kernel, used)


def best(ours, records):
    return next(iter(choices(ours, records).items()))


def test_a_notebook_keeps_its_port_and_leaves_the_others_theirs():
    records = {FIRST: record("a"), SECOND: record("b")}

    assert best(record("a"), {})[0] == 12356
    assert [best(record(name), records)[0] for name in "abc"] == [FIRST, SECOND, THIRD]


def test_a_renamed_notebook_is_known_by_its_kernel_and_later_by_its_new_name():
    port, renamed = best(record("train", "k"), {SECOND: record("Untitled", "k")})

    assert (port, renamed.notebook) == (SECOND, "Untitled")
    assert best(record("train", "other"), {port: renamed})[1].notebook == "Untitled"


def test_of_two_nameless_notebooks_in_one_folder_each_kernel_gets_its_own():
    records = {FIRST: record("folder", "k1", used=1), SECOND: record("folder", "k2", used=2)}

    assert [best(record("folder", it), records)[0] for it in ("k1", "k2")] == [FIRST, SECOND]


def test_when_every_port_has_a_record_the_oldest_is_taken_under_the_new_name():
    records = {port: record(str(port), used=-port) for port in AUTOMATIC_PORTS}

    assert best(record("new"), records) == (AUTOMATIC_PORTS[-1], record("new"))


def test_a_worker_with_any_other_port_serves_only_that():
    assert ports_served_with(12358) == (12358,)
    assert ports_served_with(SECOND) == ports_served_with(FIRST) == AUTOMATIC_PORTS


@pytest.mark.parametrize(
    ("ours", "theirs", "digest", "has_variables", "is_displaced"),
    [
        ("a", "a", DIGEST, False, False),
        ("a", "a", "other", False, True),
        ("a", "a", "other", True, False),
        ("a", "b", DIGEST, True, True),
        ("a", "b", DIGEST, False, True),
        ("", "b", DIGEST, True, False),  # Naming the port takes over whatever dials it.
        ("a", "", DIGEST, True, False),
        ("a", "", "", False, False),  # The local agent.
    ],
)
def test_an_agent_gives_way(ours, theirs, digest, has_variables, is_displaced):
    updates = Updates()
    updates.notebook = ours
    held = Held((0,), (0,) if has_variables else (), 1, {})
    hello = Hello(Host(*[""] * 6), 1, None, held, (0,), theirs, digest)

    assert updates.displaces(b"key", hello) is is_displaced


@pytest.mark.parametrize(
    ("saved_for", "is_delivered"),
    [
        ((b"laptop", SECOND, "/my work/a"), True),
        ((b"laptop", FIRST, "/my work/b"), False),
        ((b"another", FIRST, "/my work/a"), False),
        ((b"laptop", FIRST), True),  # As 0.2.0 saved it.
        ((b"laptop", 23456), False),
    ],
)
def test_a_held_checkpoint_goes_to_its_notebook(tmp_path, monkeypatch, saved_for, is_delivered):
    monkeypatch.chdir(tmp_path)
    Outbox.of_worker(*saved_for).put("a.pt", lambda stream: stream.write(b"held"))

    assert bool(Outbox.of_worker(b"laptop", FIRST, "/my work/a").waiting()) is is_delivered
