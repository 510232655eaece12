"""The user's code that a rank runs outside a cell."""

import pytest

from tests.support.workers import SUM

NAP = "import time; open('running', 'w').close(); time.sleep(600)"


def state(notebook):
    return notebook.run("%dist_status").text


def assert_free(notebook):
    notebook.pump_until(lambda: "busy" not in state(notebook), "the ranks to be idle")
    lines = notebook.on_ranks(SUM).lines
    assert [it for it in lines if "older than the laptop's" not in it] == ["[ranks 0-1] 3"]


def stop_when_running(notebook, command):
    cell = notebook.begin(command)
    notebook.pump_until((notebook.folder / "running").exists, "the user's code", cell=cell)
    cell.stop()
    (notebook.folder / "running").unlink()
    assert cell.error == "KeyboardInterrupt"
    assert_free(notebook)


@pytest.fixture
def module(local, request):
    """The file of a module that rank 1 has imported."""
    file = local.folder / f"{request.node.name}.py"
    file.write_text("version = 1\n")
    local.run(f"%dist_upload {file.name}")
    local.on_ranks(f"import {file.stem} as module", "--ranks 1")
    return file


def test_stop_ends_a_reload_and_the_old_code_stays(local, module):
    module.write_text(f"version = 2\n{NAP}")

    stop_when_running(local, f"%dist_upload {module.name}")

    note, version = local.on_ranks("module.version", "--ranks 1").lines
    assert "is older than the laptop's" in note and version == "[rank 1] 1"
    module.write_text("version = 3")
    local.run(f"%dist_upload {module.name}")
    assert local.on_ranks("module.version", "--ranks 1").text == "[rank 1] 3"


def test_a_collective_in_a_reload_is_refused(local, module):
    module.write_text("import torch.distributed as dist; dist.barrier()")

    text = local.fail(f"%dist_upload {module.name}", "NbdistError")

    assert "barrier cannot run in a module's reload" in text
    module.write_text("")
    local.run(f"%dist_upload {module.name}")
    assert_free(local)


def test_stop_ends_the_unpickling_of_a_push(local):
    local.run(f"class Napper:\n    def __reduce__(self): return exec, ({NAP!r},)\nit = Napper()")

    stop_when_running(local, "%dist_push it --ranks 1")


def test_stop_reaches_the_unpickling_before_the_notebook_waits_for_it(local):
    local.run(
        f"class Napper:\n    def __reduce__(self): return exec, ({NAP!r},)\nit = Napper()\n"
        "import time\nfrom unittest.mock import patch\n"
        "from nbdist.cluster.messenger import Messenger\n"
        "def call(self, ranks, request, plain=Messenger.call):\n"
        "    answers = plain(self, ranks, request)\n"
        "    if type(request).__name__ == 'UnpackValue': time.sleep(600)\n"
        "    return answers\n"
        "late = patch.object(Messenger, 'call', call)"
    )

    stop_when_running(local, "with late:\n    %dist_push it --ranks 1")


def test_one_stop_ends_a_push_that_is_still_queued_on_the_rank(local):
    local.run(
        f"class Napper:\n    def __reduce__(self): return exec, ({NAP!r},)\nit = Napper()\n"
        "from unittest.mock import patch\nfrom nbdist.cluster.messenger import Messenger\n"
        "def call(self, ranks, request, plain=Messenger.call):\n"
        "    answers = plain(self, ranks, request)\n"
        "    if type(request).__name__ == 'UnpackValue': print('asked')\n"
        "    return answers"
    )
    local.on_ranks(
        "import asyncio, time\nasync def hog():\n    await asyncio.sleep(0.01); time.sleep(600)\n"
        "task = asyncio.create_task(hog())",
        "--ranks 1",
    )
    local.pump_until(lambda: "an earlier cell's task" in state(local), "the task")
    cell = local.begin("with patch.object(Messenger, 'call', call):\n    %dist_push it --ranks 1")
    cell.wait_for_text("asked")

    cell.stop()

    assert_free(local)
    assert not (local.folder / "running").exists()


def test_a_stop_that_lands_in_a_finalizer_still_ends_the_cell(local):
    code = f"class Napper:\n    def __del__(self): {NAP}\nimport time\nNapper()\ntime.sleep(600)"

    stop_when_running(local, f"%%distributed --ranks 1\n{code}")


def test_stop_ends_the_pickling_of_a_pull(local):
    local.on_ranks(f"class Napper:\n    def __reduce__(self): {NAP}\nit = Napper()")

    stop_when_running(local, "%dist_pull it --ranks 1")


@pytest.mark.slow
def test_a_completion_that_hangs_shows_as_busy_and_is_interrupted(local):
    local.on_ranks("import time\nclass Dozer:\n    def __dir__(_): time.sleep(600)\nit = Dozer()")
    local.client.complete("%%distributed\nit.")

    text = local.run("%dist_status --stacks").text

    assert "busy: running a completion" in text
    assert "line 3: def __dir__" in text
    assert local.run("%dist_interrupt").text == "Interrupted a completion on rank 0."
    assert_free(local)


def test_a_task_that_holds_a_rank_shows_as_busy_and_stops_with_the_next_cell(local):
    local.on_ranks(
        "import asyncio, time\nasync def hog():\n    await asyncio.sleep(0.01); time.sleep(600)\n"
        "task = asyncio.create_task(hog())",
        "--ranks 1",
    )
    local.pump_until(lambda: "busy: running an earlier cell's task" in state(local), "the task")

    cell = local.begin("%distributed --ranks 1 pass")
    cell.wait_for_text("Waiting for an earlier cell's task")

    assert "stopped" in cell.stop().settle()
    assert_free(local)
