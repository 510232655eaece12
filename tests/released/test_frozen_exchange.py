"""A worker's supervisor is never upgraded, so every later nbdist must still serve it."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import msgspec

import nbdist
from nbdist.cluster.updates import Updates
from tests.support.workers import free_ports

PROGRAM = "from nbdist.machine.processes import main_of; main_of('nbdist.mains.agent_main')()"


def ask(have):
    request = msgspec.msgpack.encode({"type": "code_request", "have": have, "problem": ""})
    first, offer, package = Updates().answer(b"key", memoryview(request))
    assert first == b"nbdist-worker/1"
    return msgspec.msgpack.decode(offer), package


def test_a_notebook_sends_its_package_to_a_worker_that_lacks_it():
    offer, package = ask([])

    assert (offer["type"], offer["notebook"]) == ("code_offer", "")
    assert any(line.startswith("pyzmq") for line in offer["requirements"])
    sent, source = zipfile.ZipFile(io.BytesIO(package)), Path(nbdist.__file__).parent
    assert sent.read("nbdist/cli.py").decode() == (source / "cli.py").read_text(encoding="utf-8")
    files = [it for it in source.rglob("[!.]*.*") if "__pycache__" not in it.parts]
    left_out = {it.relative_to(source.parent).as_posix() for it in files} - set(sent.namelist())
    assert left_out == {"nbdist/py.typed"}
    assert ask([offer["digest"]]) == (offer, b"")


def test_an_agent_starts_reports_and_stops_as_the_first_supervisor_expects(tmp_path):
    launch = {
        "type": "launch",
        "address": "127.0.0.1",
        "port": free_ports(),
        "machine_name": "",
        "notebook_key": "0" * 40,
        "notebook": "a",
        "digest": "0",
        "gpus": [None],
        "device": "cpu",
        "first_rank": None,
        "interface": None,
        "names_gpus": False,
    }
    orders = launch, {"type": "others", "states": [{"type": "state"}]}, {"type": "stop"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    with subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=tmp_path, **pipes) as agent:
        agent.stdin.write("".join(f"{json.dumps(it)}\n" for it in orders).encode())
        agent.stdin.flush()
        state = json.loads(agent.stdout.readline())
        assert agent.wait() == 0

    expected = {"type": "state", "notebook": "a", "ranks": 0, "attached": False, "refusal": ""}
    assert (expected | {"displaced": False, "gpus": []}).items() <= state.items()
