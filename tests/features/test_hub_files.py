"""Which repository `hf://` names, which of its files travel, and where a machine keeps them."""

import os
import subprocess
import sys

import pytest

from nbdist import NbdistError
from nbdist.features.files.hub import cache, fetching
from nbdist.features.files.hub import repository as rules
from nbdist.features.files.hub.repository import Repository

MODEL, DATA = Repository("model", "org/name"), Repository("dataset", "org/name")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hf://org/name", MODEL),
        ("HF://models/org/name/", MODEL),
        ("hf:/org/name", MODEL),  # What pathlib makes of it.
        ("hf:\\org\\name", MODEL),
        ("https://huggingface.co/datasets/org/name", DATA),
        ("hf://datasets/org/name", DATA),
        ("hf://gpt2", Repository("model", "gpt2")),
        ("hf/org/name", None),
    ],
)
def test_a_repository_is_named_as_people_type_it(typed, meant):
    assert rules.parse_repository(typed) == meant


@pytest.mark.parametrize(
    "typed", ["hf://", "hf://a/b/config.json", "hf://a/b@v2", "hf://../b", "hf://a--b", "hf://a/*"]
)
def test_what_is_no_whole_repository_is_refused(typed):
    with pytest.raises(NbdistError, match="write hf://ORG/NAME"):
        rules.parse_repository(typed)


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (
            "README.md config.json merges.txt model.safetensors spiece.model tokenizer.json",
            ".gitattributes 64.tflite coreml/a.mlpackage/Manifest.json coreml_model.mlmodel "
            "flax_model.msgpack logo.png pytorch_model.bin rust_model.ot tf_model.h5 at-12:30.log",
        ),
        (
            "1_Pooling/config.json 2_Dense/pytorch_model.bin model.safetensors modules.json",
            "onnx/model.onnx onnx/tokenizer.json openvino/openvino_model.bin model.onnx_data",
        ),
        (
            "model-00001-of-00002.safetensors model-00002-of-00002.safetensors "
            "model.safetensors.index.json tokenizer.model.v3",
            "consolidated.safetensors original/consolidated.00.pth pytorch_model.bin.index.json "
            "pytorch_model-00001-of-00001.bin",
        ),
        (
            "adapter_config.json adapter_model.safetensors pytorch_model.bin",
            "adapter_model.bin checkpoint-500/adapter_model.safetensors optimizer.pt "
            "training_args.bin runs/a/events.out.tfevents.1",
        ),
        (
            "model_index.json scheduler/scheduler_config.json "
            "unet/diffusion_pytorch_model.safetensors",
            "v1-5.ckpt v1-5.safetensors unet/diffusion_pytorch_model.fp16.safetensors",
        ),
        ("colbert_linear.pt modeling_own.py model.fp16.safetensors", ""),
    ],
)
def test_one_format_of_a_models_weights_travels_with_its_small_files(needed, others):
    assert rules.needed_files(MODEL, f"{others} {needed}".split()) == sorted(needed.split())


def test_all_of_a_data_set_travels():
    files = ["README.md", "runs/a.png", "train.h5"]

    assert rules.needed_files(DATA, [".gitattributes", *files]) == files


def test_only_a_repository_with_weights_and_none_for_pytorch_is_for_other_runtimes():
    assert rules.is_for_other_runtimes(["config.json", "onnx/model.onnx", "q4.gguf"])
    assert not rules.is_for_other_runtimes(["model.safetensors", "onnx/model.onnx"])
    assert not rules.is_for_other_runtimes(["tokenizer.json"])


@pytest.mark.parametrize(
    ("repository", "files", "lacking"),
    [
        (MODEL, "config.json model.safetensors.index.json tokenizer.json", "its weights"),
        (MODEL, "model-00001-of-00003.safetensors", "2 of the 3 parts of model"),
        (MODEL, "config.json pytorch_model.bin", ""),
        (DATA, "README.md", "its data"),
        (DATA, "a/train-00000-of-00002-1f.parquet", "1 of the 2 parts of a/train"),
        (DATA, "a/train-00000-of-00001.parquet b/train-00000-of-00001.parquet", ""),
    ],
)
def test_a_cache_that_holds_only_a_part_is_noticed(repository, files, lacking):
    assert rules.what_is_lacking(repository, files.split()) == lacking


def test_the_cache_is_where_huggingface_hub_will_look(tmp_path):
    script = """if True:
        import importlib, os, sys
        from nbdist.features.files.hub.cache import cache_folder
        for name in ("", "XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"):
            os.environ.update({name: f"~/$DRIVE/{name}"} if name else {})
            sys.modules.pop("huggingface_hub.constants", None)
            ours = cache_folder()
            theirs = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
            assert str(ours) == os.path.abspath(theirs), (ours, theirs)
        os.environ["HF_HUB_CACHE"] = "too late"
        assert cache_folder() == ours
    """
    env = {name: it for name, it in os.environ.items() if not name.startswith(("HF_", "XDG_"))}

    subprocess.run([sys.executable, "-c", script], env=env | {"DRIVE": "d"}, check=True)


def test_a_repository_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(NbdistError, match=r"org/name needs 1024.0 TiB more in .*HF_HOME"):
        cache.check_room(tmp_path, MODEL, 2**50)


def test_a_laptop_without_huggingface_hub_is_told_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)

    with pytest.raises(NbdistError, match="%pip install huggingface_hub"):
        fetching.fetch(MODEL)
