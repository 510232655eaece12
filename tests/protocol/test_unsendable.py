"""What cannot be encoded or decoded fails its own cell or request, and the link goes on."""

import functools

import msgspec
import pytest

from nbdist import NbdistError
from nbdist.net.dispatcher import Caller, Dispatcher
from nbdist.protocol.encoding import unpack
from nbdist.protocol.frames import MAX_FRAME_BYTES
from tests.support.workers import SUM

CLUSTER = "get_ipython().magics_manager.registry['RunningMagics'].notebook.api"
UNSENDABLE = {
    "too large": lambda: bytes(MAX_FRAME_BYTES),
    "OverflowError": lambda: 2**70,
    "TypeError": object,
    "RecursionError": lambda: functools.reduce(lambda inner, _: [inner], range(20_000), []),
}


@pytest.fixture
def cluster(local):
    yield local
    assert local.on_ranks(SUM).text == "[ranks 0-1] 3"


def answered(form, answer):
    dispatcher = Dispatcher()
    future = dispatcher.expect(1, None, form)
    answer(Caller(lambda payload: dispatcher.dispatch(unpack(payload), None, None), (), 1))
    return future.exception(0)


@pytest.mark.parametrize("cause", UNSENDABLE)
def test_a_reply_that_cannot_be_sent_fails_its_call(cause):
    error = answered(object, lambda caller: caller.reply(UNSENDABLE[cause]()))

    assert isinstance(error, NbdistError) and cause in str(error)


@pytest.mark.parametrize("reply", [7, msgspec.Raw(b"\xa1\xff")])
def test_a_reply_that_cannot_be_read_fails_its_call(reply):
    assert "could not be read" in str(answered(str, lambda caller: caller.reply(reply)))


def test_a_lone_surrogate_in_a_reply_arrives_as_its_escape():
    dispatcher = Dispatcher()
    future = dispatcher.expect(1, None, dict[str, list[str]])

    Caller(lambda it: dispatcher.dispatch(unpack(it), None, None), (), 1).reply(
        {"\ud800": ["a\udfff"]}
    )

    assert future.result(0) == {"\\ud800": ["a\\udfff"]}


def test_a_failure_arrives_whatever_its_reason_holds():
    error = answered(str, lambda caller: caller.fail("\ud800" + "x" * MAX_FRAME_BYTES))

    assert str(error).startswith("\\ud800xx")


def test_the_store_waits_for_large_values_and_refuses_one_that_cannot_travel(cluster):
    cluster.on_ranks(
        "store = dist.distributed_c10d._get_default_store()\n"
        "store.set(f'large{rank}', bytes(20 * 2**20))\n"
        "store.wait(['large0', 'large1'])\n"
        "dist.barrier()\n"
        "assert store.num_keys() >= 1 and store.delete_key(f'large{rank}')"
    )

    assert "too large" in cluster.fail("%distributed --ranks 0 store.set('k', bytes(2**25))")


@pytest.mark.parametrize("background", [False, True])
def test_a_lone_surrogate_in_a_cell_is_an_error(cluster, background):
    run = f"{CLUSTER}.run('x = 1  # ' + chr(0xD83D), background={background})"

    assert "'\\ud83d' is only half of a character" in cluster.fail(run, "NbdistError")


def test_a_cell_that_cannot_be_read_fails(cluster):
    assert "(Execute) could not be read" in cluster.fail(f"{CLUSTER}.run(b'x = 1')")


def test_a_cell_whose_end_cannot_be_read_fails(cluster):
    spoil_once = (
        "from nbdist.rank.agent_link import AgentLink\n"
        "def spoiled(link, message, send=AgentLink.send):\n"
        "    if type(message).__name__ == 'CellEnd':\n"
        "        message.lost, AgentLink.send = 'not a list', send\n"
        "    send(link, message)\n"
        "AgentLink.send = spoiled"
    )

    assert "(CellEnd) could not be read" in cluster.fail(f"%%distributed\n{spoil_once}")
