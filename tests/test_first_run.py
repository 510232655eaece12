"""The cells of docs/first-run.md on bare PCs with no internet, and then an upgrade."""

import os
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from tests.support import bare_pcs
from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.releases import LaterRelease
from tests.support.workers import joined

pytestmark = pytest.mark.slow

LIBRARIES, MODEL = ("peft", "transformers"), "distilbert/distilgpt2"
FOUND = f"from importlib.util import find_spec; [it for it in {LIBRARIES} if find_spec(it)]"


def cache_with_the_model(folder):
    """No namespace reaches the hub, so the laptop is offline too."""
    snapshot = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    repository = Path(snapshot).parents[1]
    shutil.copytree(repository, folder / repository.name, copy_function=os.symlink)
    return {"HF_HUB_CACHE": str(folder)}


@pytest.mark.parametrize("second_pc", [bare_pcs.linux_pc, bare_pcs.windows_pc])
def test_bare_pcs_get_libraries_a_model_and_an_upgrade(tmp_path, pytestconfig, second_pc):
    page = (pytestconfig.rootpath / "docs/first-run.md").read_text(encoding="utf-8")
    init, send, train, finish = re.findall(r"(?s)```python\n(.*?)```", page)
    env = cache_with_the_model(tmp_path / "laptop-hf")
    pcs = bare_pcs.linux_pc(tmp_path / "one", LIBRARIES), second_pc(tmp_path / "two", LIBRARIES)
    release = LaterRelease(tmp_path / "clone", "upgraded")
    with network(3) as (laptop, *hosts):
        for pc, host in zip(pcs, hosts, strict=True):
            pc["host"] = host
            pc["env"]["PIP_COMPILE"] = "0"  # Hundreds of models that nothing here imports.
        with (
            Notebook(tmp_path / "laptop", host=laptop, env=env, load=False) as notebook,
            joined(notebook, init, tmp_path, *pcs) as (*_, started),
        ):
            assert started.error is None, started.traceback
            assert notebook.on_ranks(FOUND).text == "[ranks 0-1] []"

            sent = notebook.run(send).text
            trained = notebook.run(train).text
            logged = notebook.on_ranks("trainer.state.log_history", "--solo --ranks 0").text
            spread = notebook.on_ranks(
                "import nbdist; model = nbdist.spread(name, shares=[1, 1])", "--together"
            ).text
            notebook.run(finish)

            assert f"[ranks 0-1] Uploaded {MODEL}" in sent
            assert "rank 1 took" in trained and "rank 1 holds 3" in spread
            assert "Loading weights: 100%" in trained  # tqdm came after the ranks had started.
            assert not re.search("Retrying|Could not reach|Unable to fetch", trained + spread)
            first, _, last = map(float, re.findall(r"'loss': ([0-9.]+)", logged))
            assert last < first - 0.5
            adapter = load_file(notebook.folder / "adapter/adapter_model.safetensors")
            assert all(it.any() for it in adapter.values())

            notebook.restart(env=release.env)
            upgraded = notebook.run(init).text

            assert upgraded.count("was sent this notebook's nbdist") == 2
            cell = notebook.on_ranks(f"import nbdist; print(nbdist.EDITION); {FOUND}")
            assert cell.lines == ["[ranks 0-1] upgraded", f"[ranks 0-1] {list(LIBRARIES)}"]
            again = notebook.run(send).text
            assert f"[ranks 0-1] Already up to date: {MODEL}" in again and "Installed" not in again
