"""`from_pretrained`, run twice: without weights to see the model, and then for one rank's part.

transformers does the loading, so its renamings, conversions and quantizers all apply.
"""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel, core_model_loading, modeling_utils

from nbdist.errors import NbdistError
from nbdist.features.spread import weight_files
from nbdist.patches import Patches

Load = Callable[[], Any]
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # Otherwise four threads each hold a stored tensor.


class _Built(Exception):
    """Ends `from_pretrained` before it reads a weight."""


class _Absent(nn.Module):
    """Stands for another rank's layer while loading. Only code that names a part finds it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["absent"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.absent, name)


def build_empty(load: Load) -> tuple[Any, Any]:
    """The model on the meta device, and how transformers would load it. Fetches no weights."""

    def no_files(*args: Any, **kwargs: Any) -> Any:
        return [], {"dtype": torch.float32}  # The most that a config without a dtype can mean.

    def stop(model: Any, state: Any, files: Any, options: Any) -> None:
        raise _Built(model, options)

    with Patches() as patches:
        patches.set(modeling_utils, "_get_resolved_checkpoint_files", no_files)
        patches.set(PreTrainedModel, "_load_pretrained_model", staticmethod(stop))
        try:
            load()
        except _Built as built:
            return built.args
    raise TypeError("`kind` must be a transformers model class, such as AutoModelForCausalLM.")


def load_part(
    load: Load, empty: Any, empty_options: Any, path: str, own: range, on_host: str
) -> tuple[Any, set[str], list[str]]:
    """The model with only its `own` layers loaded, the weights that it lacked, and its files.

    `on_host` names a module that stays in host memory, if any.
    """
    prefix = empty.base_model_prefix
    inner = re.escape(path.removeprefix(f"{prefix}."))
    layer_pattern = re.compile(rf"(?:{re.escape(prefix)}\.)?{inner}\.(\d+)\.")
    count = len(empty.get_submodule(path))
    stored: list[str] = []
    missing: set[str] = set()
    opened: list[str] = []

    def is_remote(name: str) -> bool:
        match = layer_pattern.match(name)
        return match is not None and int(match[1]) not in own and int(match[1]) < count

    def own_shards(name: str, index_file: str, **kwargs: Any) -> Any:
        index = json.loads(Path(index_file).read_bytes())
        stored.extend(index["weight_map"])
        names = _names_in(empty, empty_options, stored)
        index["weight_map"] = {
            key: file for key, file in index["weight_map"].items() if not is_remote(names[key])
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "index.json").write_text(json.dumps(index))
            return all_shards(name, str(Path(folder, "index.json")), **kwargs)

    def open_unmapped(file: str, *args: Any, **kwargs: Any) -> Any:
        unmapped = {"backend": "pread"} if "backend" in kwargs else {}
        try:
            return weight_files.WeightFile(file, plain_open(file, *args, **kwargs | unmapped))
        except SafetensorError as error:
            raise NbdistError(
                f"{file} is damaged or incomplete ({error}). Copy or download it again."
            ) from None

    def load_own(model: Any, state: Any, files: Any, options: Any) -> Any:
        layers = model.get_submodule(path)
        for index in set(range(count)).difference(own):
            layers[index] = _Absent(layers[index])
        if on_host:
            options = dataclasses.replace(options, device_map={on_host: "cpu"} | options.device_map)
        opened.extend(files)
        report, offloaded = load_all(model, state, files, options)
        report.unexpected_keys -= set(filter(is_remote, report.unexpected_keys))
        missing.update(report.missing_and_mismatched())
        # Saving undoes the conversions that were used, which must include the other ranks'.
        _names_in(empty, options, stored)
        model._weight_conversions = [it for it in options.weight_mapping if it.was_used()]
        return report, offloaded

    with Patches() as patches:
        if _ONE_AT_A_TIME not in os.environ:
            patches.callback(os.environ.pop, _ONE_AT_A_TIME, None)
            os.environ[_ONE_AT_A_TIME] = "1"
        all_shards = patches.set(modeling_utils, "get_checkpoint_shard_files", own_shards)
        plain_open = patches.set(modeling_utils, "safe_open", open_unmapped)
        patches.around(core_model_loading, "_materialize_copy", weight_files.read)
        load_all = patches.set(PreTrainedModel, "_load_pretrained_model", staticmethod(load_own))
        model = load()
    layers = model.get_submodule(path)
    for index in set(range(count)).difference(own):
        layers[index] = _as_if_loaded(layers[index].absent.eval())
    return model, missing, opened


def _names_in(model: Any, options: Any, keys: list[str]) -> dict[str, str]:
    """The model's name for each of a checkpoint's keys."""
    loading, state = core_model_loading, model.state_dict()
    renamings = [it for it in options.weight_mapping if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in options.weight_mapping if isinstance(it, loading.WeightConverter)]
    names = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, _ = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        names[key] = key if name not in state and key in state else name
    return names


def _as_if_loaded(layer: nn.Module) -> nn.Module:
    """Libraries count a 4-bit weight by its packed shape. Loading also makes weights trainable."""
    layer._apply(lambda it: it if it.is_meta else it.to("meta"))  # Some begin as random numbers.
    for weight in layer.parameters():
        if hasattr(weight, "quant_storage"):
            storage = weight.quant_storage
            shape = (weight.numel() + 1) // (2 * storage.itemsize), 1
            weight.requires_grad_(False).data = torch.empty(shape, dtype=storage, device="meta")
        else:
            weight.requires_grad_(weight.is_floating_point() and not hasattr(weight, "SCB"))
    return layer
