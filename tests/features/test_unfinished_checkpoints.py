"""An agent and an outbox in this process, while the notebook fetches what a rank still writes."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from nbdist.features.checkpoints import messages as m
from nbdist.features.checkpoints import on_agent, on_rank
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.transfer.table import Transfers, at_once


class Agent:
    def __init__(self, folder):
        self.outbox, self.transfers, self._answers = Outbox(folder), Transfers(), {}
        host = mock.Mock(transfers=self.transfers, rank_environment={})
        host.own_thread = lambda _: at_once
        host.serve = lambda form, answer, _: self._answers.update({form: answer})
        on_agent.install(host, self.outbox)

    def ask(self, request):
        return self._answers[type(request)](request)

    def open(self, stream):
        stream.write(b"new")
        self.ask(m.OpenUnfinished(1, Path(stream.name).name))

    def files(self):
        return [it.suffix for it in self.outbox.folder.iterdir() if it.name != ".gitignore"]


@pytest.fixture
def agent(tmp_path):
    made = Agent(tmp_path)
    yield made
    made.transfers.reset()


@contextlib.contextmanager
def held_open_on_windows(suffix):
    def unlink(path, missing_ok=False, usual=Path.unlink):
        if path.suffix == suffix:
            raise PermissionError(13, "The file is in use")
        usual(path, missing_ok)

    with mock.patch.object(Path, "unlink", unlink):
        yield


def test_a_stopped_save_leaves_nothing_though_the_agent_had_it_open(agent):
    def stopped(stream):
        agent.open(stream)
        raise KeyboardInterrupt

    with held_open_on_windows(".pt"), pytest.raises(KeyboardInterrupt):
        agent.outbox.put("a.pt", stopped)
    agent.transfers.drop(1)

    assert agent.files() == []


def test_a_save_goes_on_when_the_notebook_gives_up(agent):
    agent.outbox.put("a.pt", lambda stream: (agent.open(stream), agent.transfers.drop(1)))

    assert [it.read_bytes() for it in agent.outbox.waiting()] == [b"new"]


def test_an_older_checkpoint_that_its_rank_could_not_remove_is_not_sent_afterwards(agent):
    with mock.patch("nbdist.features.checkpoints.outbox.time", mock.Mock(time=lambda: 1.0)):
        agent.outbox.put("a.pt", lambda stream: stream.write(b"old"))
    agent.outbox.put("b.pt", lambda stream: stream.write(b"other"))
    with held_open_on_windows(".json"):
        agent.outbox.put("a.pt", agent.open)

    agent.ask(m.RemoveCheckpoint(1))

    assert agent.ask(m.ListCheckpoints()) == ["b.pt"]


def test_what_a_crashed_save_left_goes_once_it_is_old(agent):
    def crash(stream):
        raise SystemExit

    with mock.patch.object(Path, "unlink"), pytest.raises(SystemExit):
        agent.outbox.put("a.pt", crash)
    assert agent.ask(m.ListCheckpoints()) == [] and ".pt" in agent.files()

    os.utime(next(agent.outbox.folder.glob("*.pt")), (1, 1))
    agent.ask(m.ListCheckpoints())

    assert agent.files() == []


def test_a_save_may_skip_the_data_of_its_tensors(tmp_path):
    saver = on_rank.Saver(host := mock.Mock(folder=tmp_path))

    with mock.patch.object(on_rank, "_saver", saver), torch.serialization.skip_data():
        on_rank.save(torch.ones(2**22), tmp_path / "shapes.pt")

    (file,), last = Outbox(tmp_path).waiting(), host.send.call_args_list[-2].args[0]
    assert torch.load(file).shape == (2**22,) and last.size == file.stat().st_size
