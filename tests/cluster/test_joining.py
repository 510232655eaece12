import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from nbdist.net import keys, pairing
from nbdist.net.sockets import ClientSocket, DialResult
from nbdist.protocol import frames
from tests.support.notebook import Notebook
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, SUM, Worker, free_ports, has_ended, init_line, joined

OTHER_RELEASE = (
    "-c",
    "import sys, nbdist.cli, nbdist.net.pairing as p; p.FROZEN = b'nbdist/99'; "
    "sys.exit(nbdist.cli.main())",
)


def test_with_no_cluster_a_cell_says_how_to_start_one_and_torch_is_not_loaded(notebook):
    assert "%dist_init" in notebook.fail("%distributed 1", "NbdistError")
    assert notebook.run("import sys; 'torch' in sys.modules").text == "False"


def test_each_machine_that_cannot_join_is_told_why_and_the_wait_goes_on(notebook, tmp_path):
    waiting = notebook.begin(init_line(2))
    address, code = waiting.wait_for_text(JOIN_LINE).groups()
    with ExitStack() as stack:

        def worker(name, *arguments, **options):
            return stack.enter_context(Worker(tmp_path / name, address, *arguments, **options))

        first = worker("first", "--rank", "0", "--procs", "1", env={"NBDIST_CODE": code.lower()})
        waiting.wait_for_text("1 of 2 remote ranks joined")
        refused = {
            "code is wrong": worker("wrong", "--code", "0000-0000-0000"),
            "add --code": worker("unpaired"),
            "already claimed rank 0": worker("twin", "--code", code, "--rank", "0", "--procs", "1"),
            "has room for 1": worker("large", "--code", code, "--procs", "2"),
            "same nbdist release": worker("other", "--code", code, start=OTHER_RELEASE),
        }
        for reason, each in refused.items():
            assert each.exit_status() == 1
            assert reason in each.output
            assert "Traceback" not in each.output

        assert waiting.stop().error == "KeyboardInterrupt"
        assert "1 of 2 remote ranks joined" in waiting.text
        assert code not in waiting.text
        assert first.process.poll() is None


def test_a_wait_can_time_out_and_frees_its_port(notebook):
    init = init_line(1, "--timeout 0.2")

    for _ in range(2):
        assert "0 of 1 remote ranks joined" in notebook.fail(init, "NbdistError")


def test_a_port_in_use_is_named_with_the_flag(notebook):
    port = free_ports()
    with socket.create_server(("127.0.0.1", port)):
        text = notebook.fail(
            f"%dist_init --remote 1 --address 127.0.0.1 --port {port}", "NbdistError"
        )

    assert f"Port {port} is in use" in text
    assert "--port" in text


def test_init_again_keeps_the_cluster_and_its_variables(local):
    local.on_ranks("kept = 5")

    assert "already running" in local.run("%dist_init -n 2 --device cpu").text
    local.run("%reload_ext nbdist")
    assert local.on_ranks("kept").text == "[ranks 0-1] 5"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["my-laptop"], "my-laptop"),
        (["127.0.0.1", "--code", "short"], "not a pairing code"),
        (["127.0.0.1", "--procs", "0"], "1 to 1024"),
        (["127.0.0.1", "--gpus", "a"], "such as 0,1"),
        (["127.0.0.1", "--interface", "no-such-adapter"], "no-such-adapter"),
    ],
)
def test_a_bad_worker_line_gets_one_sentence(tmp_path, arguments, advice):
    with Worker(tmp_path / "pc", *arguments) as worker:
        assert worker.exit_status() != 0
        assert advice in worker.output
        assert len(worker.output.splitlines()) == 1


def test_a_script_can_use_a_cluster_without_ipython(tmp_path):
    script = (
        "import sys, nbdist\n"
        "with nbdist.Cluster(1, env={'GREETING': 'hello'}) as cluster:\n"
        "    result = cluster.run('import os; print(os.environ[\"GREETING\"])')\n"
        "    try: cluster.run('1 / 0')\n"
        "    except nbdist.RemoteError as error: print(error.ranks, result.by_rank)\n"
        "    print(cluster.status()[0].state, {'torch', 'IPython'} & set(sys.modules))\n"
    )

    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout.splitlines()[-3:] == ["[rank 0] hello", "(0,) {0: 'hello'}", "idle set()"], (
        done
    )


class TestOneLocalAndOneRemoteRank:
    """One cluster's life, in order."""

    @pytest.fixture(scope="class")
    @classmethod
    def mixed(cls, tmp_path_factory):
        folder, init = tmp_path_factory.mktemp("mixed"), init_line(1, "-n 1 --device cpu")
        with Notebook(folder / "laptop") as notebook:
            waiting = notebook.begin(init)
            address, code = waiting.wait_for_text(JOIN_LINE).groups()
            with Worker(folder / "pc", address, "--code", code, "--procs", "1") as worker:
                assert waiting.wait().error is None, waiting.traceback
                notebook.init, notebook.shown, notebook.worker = init, waiting.text, worker
                notebook.address, notebook.code = address, code
                notebook.port = int(address.partition(":")[2])
                yield notebook

    def test_local_ranks_come_first_and_the_status_replaces_the_code(self, mixed):
        cell = mixed.on_ranks(
            f"import os; kept = rank; print(os.path.basename(os.getcwd())); {SUM}"
        )

        assert cell.lines == ["[rank 0] laptop", "[rank 1] pc", "[ranks 0-1] 3"]
        assert mixed.code not in mixed.shown
        assert len(re.findall("idle", mixed.shown)) == 2

    def test_the_code_has_expired_and_a_paired_worker_too_many_is_told_so(self, mixed, tmp_path):
        with (
            Worker(tmp_path / "late", mixed.address, "--code", mixed.code) as late,
            Worker(mixed.worker.folder, mixed.address) as extra,
        ):
            assert (late.exit_status(), extra.exit_status()) == (1, 1)
            assert "code has expired" in late.output
            assert "cluster is full" in extra.output

    def test_knowing_the_notebooks_key_is_not_enough_to_get_in(self, mixed, monkeypatch):
        monkeypatch.setenv("NBDIST_HOME", f"{mixed.worker.folder}-home")
        (notebook_key,) = keys.notebook_keys("127.0.0.1")

        with closing(
            ClientSocket("127.0.0.1", mixed.port + 1, notebook_key, keys.KeyPair.random())
        ) as line:
            assert line.answer(30) is DialResult.DENIED
        assert pairing.pair("127.0.0.1", mixed.port, mixed.code, "late") is DialResult.DENIED

    def test_garbage_and_oversized_frames_disturb_nothing(self, mixed, monkeypatch):
        for port in (mixed.port, mixed.port + 1):
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)) as raw:
                raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + os.urandom(100_000))
        monkeypatch.setenv("NBDIST_HOME", f"{mixed.worker.folder}-home")
        (notebook_key,) = keys.notebook_keys("127.0.0.1")
        with closing(
            ClientSocket("127.0.0.1", mixed.port + 1, notebook_key, keys.identity())
        ) as line:
            assert line.ask([b"nbdist/99", b"", b""], 30)[0].bytes == frames.PROTOCOL
            line.send([frames.PROTOCOL])
            line.send([frames.PROTOCOL, b"\xc1 not msgpack", b""])
            assert line.answer(30) is DialResult.ADMITTED
            line.send([frames.PROTOCOL, b"", bytes(frames.MAX_FRAME_BYTES + 1)])
            assert line.answer(30) is not DialResult.SILENT  # It was cut off, and dialled again.

        assert mixed.on_ranks(SUM).text == "[ranks 0-1] 3"

    def test_a_second_notebook_is_told_about_the_port(self, mixed, notebook):
        assert f"Port {mixed.port} is in use" in notebook.fail(mixed.init, "NbdistError")

    def test_after_a_notebook_restart_the_remote_rank_has_kept_its_cell_and_variables(self, mixed):
        mixed.on_ranks(
            "import os, time; runs = globals().get('runs', 0) + 1\n"
            "while not os.path.exists('go'): time.sleep(0.01)\nprint('done')",
            "--ranks 1 --background",
        )
        mixed.run("%dist_status")

        mixed.restart()
        shown = mixed.run(mixed.init).text
        (mixed.worker.folder / "go").touch()

        assert "Re-attached to rank 1" in shown
        assert "is still running" in shown
        assert mixed.run("%dist_wait").lines[-1] == "[rank 1] done"
        assert mixed.on_ranks(f"print(globals().get('runs')); {SUM}").lines == [
            "[rank 0] None",
            "[rank 1] 1",
            "[ranks 0-1] 3",
        ]

    def test_shutdown_ends_the_ranks_frees_the_ports_and_the_worker_waits(self, mixed):
        pids = re.findall(r"\] ([0-9]+)", mixed.on_ranks("import os; os.getpid()").text)

        mixed.run("%dist_shutdown")

        assert [has_ended(int(pid)) for pid in pids] == [True, True]
        assert psutil.Process(mixed.process.pid).children() == [] or os.name == "nt"
        for port in (mixed.port, mixed.port + 1):
            socket.create_server(("127.0.0.1", port)).close()
        mixed.worker.wait_for_text("Waiting for the next %dist_init")

    @pytest.mark.slow
    def test_a_paired_worker_started_first_needs_only_the_address(self, mixed):
        mixed.worker.kill()
        with Worker(mixed.worker.folder, mixed.address, "--procs", "1") as early:
            early.wait_for_text("Waiting for the notebook")

            mixed.run(mixed.init)

            assert mixed.on_ranks(SUM).text == "[ranks 0-1] 3"
            mixed.run("%dist_shutdown")

    def test_forget_unpairs_every_machine(self, mixed):
        mixed.worker.kill()
        assert mixed.run("%dist_init --forget").text == "Unpaired 1 machine."

        waiting = mixed.begin(init_line(1).rpartition("--port")[0] + f"--port {mixed.port}")
        with Worker(mixed.worker.folder, mixed.address) as forgotten:
            assert forgotten.exit_status() == 1
            assert "not paired" in forgotten.output
        waiting.stop()


DESCENDANTS = """
import os, psutil, subprocess, sys
batches = iter(torch.utils.data.DataLoader(range(1000), num_workers=1))
sleeper = [sys.executable, '-c', 'import time; time.sleep(600)']
apart = subprocess.Popen(sleeper, start_new_session=True)
print(os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True)))
"""


def test_nothing_outlives_a_killed_notebook(notebook):
    notebook.run("%dist_init -n 1")
    notebook.on_ranks(DESCENDANTS)
    everything = [
        child.pid for child in psutil.Process(notebook.process.pid).children(recursive=True)
    ]
    assert len(everything) >= 4

    notebook.process.kill()

    wait_for(lambda: all(map(has_ended, everything)), "every process to end")


@pytest.mark.slow
def test_a_killed_worker_leaves_nothing_is_shown_as_gone_and_can_come_back(notebook, tmp_path):
    init = init_line(1, "-n 1 --device cpu")
    with joined(notebook, init, tmp_path, {"arguments": ["--procs", "1"]}) as (worker, _):
        pids = notebook.on_ranks(DESCENDANTS, "--ranks 1").text.split()[2:]
        cell = notebook.begin(
            "%%distributed\nimport time; kept = 1; print('in')\n"
            "time.sleep(600 * rank); dist.barrier()"
        )
        cell.wait_for_text(r"\[ranks 0-1\] in")

        worker.kill()

        wait_for(lambda: all(has_ended(int(pid)) for pid in pids), "its descendants to end")
        assert re.match(r"RemoteError: rank 1 .* gone", cell.wait().traceback)
        assert "gone" in notebook.run("%dist_status").lines[2]
        assert "rank 1" in notebook.fail("%distributed 1", "NbdistError")
        assert notebook.on_ranks("kept", "--ranks 0").text == "[rank 0] 1"
        with Worker(
            worker.folder, f"127.0.0.1:{re.search('--port ([0-9]+)', init)[1]}", "--procs", "1"
        ) as back:
            back.wait_for_text("Running rank 1")
            assert notebook.on_ranks(SUM).lines[-1] == "[ranks 0-1] 3"
            pid = int(notebook.on_ranks("import os; os.getpid()", "--ranks 1").text.split()[-1])

            back.process.send_signal(signal.SIGINT)

            assert back.exit_status() == 0 and back.output.endswith("Stopped.\n")
            assert has_ended(pid) and "its worker ended" in notebook.run("%dist_status").text


@pytest.mark.slow
def test_killed_local_ranks_and_their_agent_are_replaced(notebook):
    notebook.run("%dist_init -n 1")
    agent = int(notebook.on_ranks("import psutil; psutil.Process().ppid()").text.split()[-1])
    cell = notebook.begin("%distributed import time; print('in'); time.sleep(600)")
    cell.wait_for_text("in")

    psutil.Process(agent).kill()

    assert "died with its agent" in cell.wait().traceback
    assert notebook.on_ranks(SUM).text == "[rank 0] 1"


def test_neither_a_worker_nor_its_agent_loads_torch(remote):
    (agent,) = remote.workers[0].agents
    maps = [Path(f"/proc/{it.pid}/maps") for it in (remote.workers[0].process, agent)]
    if not maps[0].exists():
        pytest.skip("reads Linux's list of a process's libraries")

    assert not any("torch" in it.read_text() for it in maps)
