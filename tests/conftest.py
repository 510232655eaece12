"""Clusters are slow to start, so tests share these. A test leaves them idle and whole."""

import os
import signal
import sys
from contextlib import contextmanager

import pytest

from tests.support import simulated_cuda
from tests.support.notebook import Notebook
from tests.support.windows import windows_python
from tests.support.workers import init_line, joined

_first_names = {}  # By shared notebook: what its ranks started with.


def pytest_configure(config):
    # A shell's background job starts deaf to Ctrl-C, and so would every program that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Or each of hundreds of processes would compile the same modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Idle OpenMP threads spin, on cores that the other processes need.
    os.environ["OMP_NUM_THREADS"] = "1"
    # Kernels and workers import this checkout, with its tests' helpers, from any folder.
    paths = [os.environ.get("PYTHONPATH"), str(config.rootpath)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture(autouse=True)
def _private_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path_factory.mktemp("home")))


@contextmanager
def _shared(notebook):
    _first_names[notebook] = notebook.on_ranks("print(*globals())", "--ranks 0").text.split()[2:]
    try:
        yield
    finally:
        del _first_names[notebook]


@pytest.fixture(scope="module", autouse=True)
def _no_variables_from_other_files():
    for notebook, names in _first_names.items():
        notebook.on_ranks(
            f"from tests.support import leftovers\nleftovers.forget(globals(), {names})"
        )


@pytest.fixture
def notebook(tmp_path):
    """A notebook of this test's own, with the extension loaded and no cluster."""
    with Notebook(tmp_path / "notebook") as opened:
        yield opened


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    """A notebook with two ranks on this machine."""
    with Notebook(tmp_path_factory.mktemp("local")) as opened:
        opened.run("import torch  # The notebook's own torch must not get in the ranks' way.")
        opened.run("%dist_init -n 2 --device cpu")
        with _shared(opened):
            yield opened


@pytest.fixture(scope="session")
def remote(tmp_path_factory):
    """A notebook with two workers on the zmq transport. `.workers[rank].folder` differ."""
    folder = tmp_path_factory.mktemp("remote")
    options = [{"arguments": ["--rank", rank, "--procs", "1"]} for rank in "01"]
    init = init_line(2, "--backend zmq --device cpu")
    with Notebook(folder / "laptop") as opened, joined(opened, init, folder, *options) as started:
        *opened.workers, cell = started
        assert cell.error is None, cell.traceback
        with _shared(opened):
            yield opened


@pytest.fixture(scope="session")
def windows_pc(tmp_path_factory):
    """A notebook with rank 0 on this machine, and rank 1 on a worker under Wine."""
    folder, pc = tmp_path_factory.mktemp("windows_pc"), {"python": windows_python()}
    init = init_line(1, "-n 1 --device cpu")
    with Notebook(folder / "laptop") as opened, joined(opened, init, folder, pc) as started:
        *opened.workers, opened.started = started
        assert "Windows" in opened.started.text, opened.started.traceback
        yield opened


def _on_simulated_cards(folder, cards, gpus):
    with Notebook(folder, env=simulated_cuda.environment(cards)) as opened:
        opened.run(f"%dist_init -n 2 -g {gpus}")
        yield opened


@pytest.fixture(scope="session")
def one_card(tmp_path_factory):
    """A notebook with two ranks that share a simulated cuda:0."""
    yield from _on_simulated_cards(tmp_path_factory.mktemp("one_card"), 1, "0")


@pytest.fixture(scope="session")
def two_cards(tmp_path_factory):
    """A notebook with rank 0 on a simulated cuda:0, and rank 1 on cuda:1."""
    yield from _on_simulated_cards(tmp_path_factory.mktemp("two_cards"), 2, "0,1")
