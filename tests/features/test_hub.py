"""`%dist_upload hf://…` and `--env`, on a laptop with a login and a PC with no way to the hub.

One story, in order. Rank 0 is on the laptop, and rank 1 on the PC.
"""

import json
import shutil
from contextlib import ExitStack

import pytest

from tests.support.mock_hub import mock_hub
from tests.support.notebook import Notebook
from tests.support.workers import SUM, free_ports, init_line, joined

TOKEN, SECRET = "hf_laptops_own", "a secret value"
MODEL = {"config.json": "{}", "1_Pooling/config.json": "[]", "model.safetensors": "w" * 2_000_000}
OTHER_FORMATS = {"pytorch_model.bin": "pickled", "onnx/model.onnx": "graph"}
LOAD = """
import huggingface_hub as hub
def read(name, file, **options):
    try:
        return open(hub.hf_hub_download(name, file, **options)).read()[:8]
    except hub.errors.EntryNotFoundError:
        return None
"""


def publish(laptop, name, files):
    for path, text in files.items():
        (laptop.hub / name / path).parent.mkdir(parents=True, exist_ok=True)
        (laptop.hub / name / path).write_text(text)


def files_in(folder):
    return {it.relative_to(folder).as_posix(): it for it in folder.rglob("*") if not it.is_dir()}


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with ExitStack() as stack:
        address, fetched = stack.enter_context(mock_hub(folder / "hub"))
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        env = {"HF_ENDPOINT": address, "HF_HOME": str(folder / "laptop-hf"), "HF_TOKEN": TOKEN}
        pc = {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports()}", "HF_HOME": str(folder / "unused")}
        notebook = stack.enter_context(Notebook(folder / "laptop", env=env | quiet))
        notebook.init = init_line(1, "-n 1 --device cpu")
        options = {"env": pc | quiet, "arguments": ["--procs", "1"]}
        _, started = stack.enter_context(joined(notebook, notebook.init, folder, options))
        assert started.error is None, started.traceback
        notebook.root, notebook.hub, notebook.fetched = folder, folder / "hub", fetched
        notebook.cache = folder / ".cache/hub"  # The PC's.
        notebook.on_ranks(
            f"import os; os.environ['HF_HOME'] = {str(folder / '.cache')!r}", "--ranks 1"
        )
        yield notebook


def test_a_gated_model_arrives_once_as_real_files_and_the_token_stays(laptop):
    publish(laptop, "org/model", MODEL | OTHER_FORMATS | {".gated": TOKEN})

    assert laptop.run("%dist_upload hf://org/model").lines == [
        "[rank 0] org/model is in the laptop's cache.",
        "[rank 1] Uploaded org/model: 3 files (1.9 MiB).",
    ]

    assert laptop.fetched == {TOKEN: set(MODEL)}
    commit = (laptop.cache / "models--org--model/refs/main").read_text()
    arrived = files_in(laptop.cache / "models--org--model")
    assert set(arrived) == {
        "refs/main",
        "nbdist.json",
        *(f"snapshots/{commit}/{it}" for it in MODEL),
    }
    assert not any(it.is_symlink() or TOKEN in it.read_text() for it in arrived.values())
    assert laptop.on_ranks("'HF_TOKEN' in os.environ", "--ranks 1").text == "[rank 1] False"
    assert "[rank 1] Already up to date" in laptop.run("%dist_upload hf://org/model").text


def test_it_loads_by_name_with_no_retry_for_a_file_that_it_lacks(laptop):
    cell = laptop.on_ranks(
        f"{LOAD}\nprint(read('org/model', '1_Pooling/config.json'), read('org/model', 'none.json'),"
        "hub.file_exists('org/model', 'model.safetensors'), hub.file_exists('org/model', 'none'),"
        "len(hub.resolve_revision('org/model').resolved))"
    )

    assert cell.text == "[ranks 0-1] [] None True False 40"


def test_a_rank_with_internet_still_downloads_what_was_not_sent(laptop):
    publish(laptop, "org/other", {"config.json": "other"})

    cell = laptop.on_ranks(
        "read('org/model', 'onnx/model.onnx'), read('org/other', 'config.json')", "--ranks 0"
    )

    assert cell.text == "[rank 0] ('graph', 'other')"


def test_a_new_version_sends_and_stores_only_what_changed(laptop):
    publish(laptop, "org/model", {"config.json": "{ }"})

    assert "1 file (3 bytes); 2 unchanged" in laptop.run("%dist_upload hf://org/model").text

    first, second = laptop.cache.glob("*/snapshots/*/model.safetensors")
    assert first.samefile(second)
    assert laptop.on_ranks("read('org/model', 'config.json')").text == "[ranks 0-1] '{ }'"


def test_an_adapter_brings_its_base_model(laptop):
    config = json.dumps({"base_model_name_or_path": "org/base"})
    publish(laptop, "org/lora", {"adapter_config.json": config, "adapter_model.safetensors": "a"})
    assert "arrived, but not its base" in laptop.fail("%dist_upload hf://org/lora", "NbdistError")
    publish(laptop, "org/base", {"pytorch_model.bin": "base"})

    assert "Uploaded org/base" in laptop.run("%dist_upload hf://org/lora").text


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("hf://org/modle", "no model org/modle: check the spelling"),
        ("hf://datasets/org/model", "a model is hf://org/model"),
        ("hf://org/closed", "gated: ask for access at https://huggingface.co/org/closed"),
        ("hf://org/gguf", "no weights for PyTorch"),
        ("hf://org/model --as mine", "drop --as"),
    ],
)
def test_a_repository_that_cannot_be_sent_is_explained(laptop, typed, advice):
    publish(laptop, "org/closed", MODEL | {".gated": "another token"})
    publish(laptop, "org/gguf", {"q4.gguf": "weights"})

    error = laptop.fail(f"%dist_upload {typed}", "NbdistError")

    assert advice in error and TOKEN not in error and "\n" not in error


def test_an_offline_laptop_sends_its_cache_if_that_is_whole(laptop):
    shutil.rmtree(laptop.cache / "models--org--model")
    laptop.run("from huggingface_hub import constants; constants.HF_HUB_OFFLINE = True")

    shown = laptop.run("%dist_upload hf://org/model").text

    assert "Uploaded org/model: 3 files" in shown and "only what the laptop had cached" in shown
    assert "lacks its weights" in laptop.fail("%dist_upload hf://org/other", "NbdistError")
    assert "could not download" in laptop.fail("%dist_upload hf://org/new", "NbdistError")
    laptop.run("constants.HF_HUB_OFFLINE = False")


def test_a_variable_of_the_notebook_reaches_live_ranks_and_is_shown_and_saved_nowhere(laptop):
    assert "getpass" in laptop.fail(f"{laptop.init} --env MY_KEY", "NbdistError")
    laptop.answers.append(SECRET)
    laptop.run("import getpass, os; os.environ['MY_KEY'] = getpass.getpass()")

    cells = [laptop.run(f"{laptop.init} --env MY_KEY"), laptop.run("%dist_status --stacks")]
    cells.append(laptop.on_ranks("import os; len(os.environ['MY_KEY']), 'read' in dir()"))

    assert "Set MY_KEY on every rank" in cells[0].text
    assert cells[-1].text == f"[ranks 0-1] ({len(SECRET)}, True)"
    assert SECRET not in repr([it.outputs for it in cells])
    assert not [it for it in files_in(laptop.root).values() if SECRET.encode() in it.read_bytes()]


@pytest.mark.slow
def test_load_dataset_finds_a_data_set_by_name_even_with_one_configuration_cached(laptop):
    configs = "".join(f"- config_name: {it}\n  data_files: {it}/*.csv\n" for it in "ab")
    files = {"README.md": f"---\nconfigs:\n{configs}---\n", "a/1.csv": "n\n1", "b/1.csv": "n\n2\n3"}
    publish(laptop, "datasets/org/rows", files)
    publish(laptop, "datasets/org/part", files)
    laptop.run("%dist_upload hf://datasets/org/rows")
    laptop.run(
        "from huggingface_hub import constants, snapshot_download\n"
        "snapshot_download('org/part', repo_type='dataset', ignore_patterns='a/*')\n"
        "constants.HF_HUB_OFFLINE = True\n"
        "%dist_upload hf://datasets/org/part\n"
        "constants.HF_HUB_OFFLINE = False"
    )

    cell = laptop.on_ranks(
        "import datasets; datasets.disable_progress_bars()\n"
        "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False\n"
        "def rows(*names, **more):\n"
        "    return [it['n'] for it in datasets.load_dataset(*names, split='train', **more)]\n"
        "rows('org/rows', 'a'), rows('org/rows', 'b', streaming=True), rows('org/part', 'b')"
    )

    assert cell.text == "[ranks 0-1] ([1], [2, 3], [2, 3])"
    assert "DatasetGenerationError" in laptop.fail("%distributed rows('org/part', 'a')")


@pytest.mark.slow
def test_ranks_that_restart_or_join_later_get_every_variable_and_its_cache(laptop):
    moved = laptop.root / "moved"
    laptop.run("import os; os.environ['MY_KEY'] = 'later'")
    laptop.run(f"{laptop.init} --env MY_KEY")
    laptop.run(f"{laptop.init} --env HF_HUB_CACHE={moved}")

    laptop.run("%dist_restart --ranks 1")
    laptop.run(laptop.init.replace("-n 1", "-n 2"))

    cell = laptop.on_ranks(f"import os; print(os.environ['MY_KEY']); {SUM}")
    assert cell.lines == ["[ranks 0-2] later", "[ranks 0-2] 6"]
    laptop.run("%dist_upload hf://org/base")
    assert list(moved.glob("models--org--base/snapshots/*/pytorch_model.bin"))
