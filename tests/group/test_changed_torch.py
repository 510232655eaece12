"""A torch that has changed something private gets one message, with the way out."""

import re

import pytest
import torch

from nbdist.group import torch_internals
from nbdist.machine.torch_versions import NEWEST, OLDEST, PINNED, TorchChanged

# Each runs before the rank's own code, and changes torch as a later release might.
CHANGES = {
    "at the start": "del torch._C._dynamo.eval_frame._FrameExecStrategy",
    "a name": "del c10d._new_process_group_helper",
    "native code": "c10d.BackendConfig.get_device_backend_map = lambda _: torch.ones(2).item()",
}
ADVICE = rf"tested with torch {OLDEST} to {NEWEST}\..* -m pip install torch=={PINNED}"


def test_a_missing_name_is_reported_with_the_range_and_the_command():
    with pytest.raises(TorchChanged, match=f"needs to count .*'_gone'.*{ADVICE}"):
        torch_internals.relying_on_torch("count")(lambda: torch._gone)()


def test_run_py_and_ci_install_the_versions_that_the_message_names(pytestconfig):
    root = pytestconfig.rootpath
    in_ci = re.search(r"windows_torches=\((.*)\)", (root / ".ci/run").read_text())[1].split()

    assert {OLDEST, PINNED, NEWEST} <= set(in_ci)
    assert f'"torch=={PINNED}"' in (root / "run.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_dist_init_shows_the_message_once(notebook, tmp_path, change):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'nbdist.mains.rank_main' in ' '.join(sys.orig_argv):\n"
        "    import torch, torch.distributed.distributed_c10d as c10d\n"
        f"    {CHANGES[change]}\n"
    )
    notebook.run(
        "import os; os.environ['PYTHONPATH'] = os.pathsep.join("
        f"[{str(tmp_path)!r}, os.environ.get('PYTHONPATH', '')])"
    )

    shown = notebook.fail("%dist_init -n 2 --device cpu", "NbdistError")

    assert len(re.findall(ADVICE, shown)) == 1, shown
    assert "Traceback" not in shown
