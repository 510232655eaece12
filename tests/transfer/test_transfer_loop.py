"""The copy loop and the table of transfers, with no sockets."""

import random
from concurrent.futures import Future

import pytest

from nbdist.disk.copying import describe_file
from nbdist.errors import NbdistError
from nbdist.transfer.channel import RequestChannel
from nbdist.transfer.copying import copy, new_transfer
from nbdist.transfer.ends import End
from nbdist.transfer.files import FileSink, FileSource
from nbdist.transfer.table import Transfers
from tests.support.shares import contents


class LateChannel(RequestChannel):
    """Answers a request only when it is waited for."""

    def __init__(self):
        self.transfers, self.pending, self.most_pending = Transfers(), {}, 0

    def send(self, message):
        self.transfers.answer(message)

    def call(self, request):
        self.pending[future := Future()] = request
        self.most_pending = max(self.most_pending, len(self.pending))
        return future

    def wait(self, pending, pulse):
        pulse()
        return self.transfers.answer(self.pending.pop(pending))


def make_files(folder, sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        (folder / str(number)).write_bytes(random.Random(number).randbytes(size))
    return [describe_file(folder, str(number), lambda: None) for number in range(len(sizes))]


def copy_files(folder, entries, advance=lambda size: None, channels=None):
    source, sink = channels or (LateChannel(), LateChannel())
    with new_transfer(source, sink) as transfer:
        source.transfers.open(transfer, FileSource(folder / "from", entries))
        sink.transfers.open(transfer, FileSink(folder / "to", entries))
        copy(transfer, source, sink, sum(it.size for it in entries), advance, chunk_bytes=10)


@pytest.mark.parametrize("sizes", [[0], [0, 0, 10, 0], [10, 0, 0, 10], [1, 9, 11, 0, 3, 200, 6]])
def test_files_arrive_wherever_the_chunks_cut_them(tmp_path, sizes):
    steps = []

    copy_files(tmp_path, make_files(tmp_path / "from", sizes), steps.append)

    assert contents(tmp_path / "to") == contents(tmp_path / "from")
    assert sum(steps) == sum(sizes)


def test_stop_cancels_a_full_window_at_both_ends_and_leaves_only_whole_files(tmp_path):
    channels, steps = (LateChannel(), LateChannel()), []

    def stop_midway(size):
        steps.append(size)
        if sum(steps) >= 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        copy_files(tmp_path, make_files(tmp_path / "from", [15, 1000]), stop_midway, channels)

    assert list(contents(tmp_path / "to")) == ["0"]
    for channel in channels:
        assert channel.most_pending == channel.window
        assert channel.pending and all(it.cancelled() for it in channel.pending)


@pytest.mark.parametrize("content", [b"shorter", bytes(30)])
def test_a_file_that_changed_since_it_was_listed_is_refused(tmp_path, content):
    entries = make_files(tmp_path / "from", [30])
    (tmp_path / "from" / "0").write_bytes(content)

    with pytest.raises(NbdistError, match="0 changed while it was being copied"):
        copy_files(tmp_path, entries)

    assert not contents(tmp_path / "to")


class Closable(End):
    closed = False

    def close(self):
        self.closed = True


def test_a_drop_that_overtakes_the_opening_leaves_nothing_open():
    transfers, end = Transfers(), Closable()
    pulse = transfers.pulse(1)
    transfers.drop(1)

    for step in pulse, lambda: transfers.open(1, end), lambda: transfers.get(1, Closable):
        with pytest.raises(NbdistError, match="stopped"):
            step()
    assert end.closed


def test_a_new_notebook_ends_the_old_ones_transfers_each_on_its_own_thread():
    transfers, end, tasks = Transfers(), Closable(), []
    transfers.open(1, end, tasks.append)
    pulse = transfers.pulse(2)

    transfers.reset()

    with pytest.raises(NbdistError, match="stopped"):
        pulse()
    assert not end.closed
    tasks.pop()()
    assert end.closed
