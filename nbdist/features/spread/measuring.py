"""What placement needs to know: where a model's layers are, their sizes, and the free memory."""

import gc
import sys
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from nbdist.features.spread.forward_pass import cannot_cut
from nbdist.features.spread.placement import ModelSizes

_TOKENS = 2048  # Room is kept for a cache of this length, and for a prompt as long.
_HIDDEN_STATES = 16  # About how many a layer holds at once, with its wide feed-forward part.
_FOUR_BITS = 0.5 + 4 / 64  # With a float32 scale for each block.


def find_layers(model: Any) -> str:
    """The name of the list that holds most of the weights."""
    if model.config.is_encoder_decoder:
        raise cannot_cut("it has both an encoder and a decoder")
    counts = {
        name: sum(weight.numel() for weight in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
    }
    path = max(counts, key=counts.__getitem__, default="")
    if not path or len(model.get_submodule(path)) < 2:
        raise cannot_cut("it has no list of layers")
    holders: dict[int, set[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        holders.setdefault(id(weight), set()).add(_layer_of(name, path))
    groups = [*holders.values()]
    groups += [{_layer_of(it, path) for it in pair} for pair in model.all_tied_weights_keys.items()]
    if any(len(group) > 1 for group in groups):
        raise cannot_cut("its layers share weights")
    return path


def _layer_of(name: str, path: str) -> str:
    return name[len(path) + 1 :].partition(".")[0] if name.startswith(f"{path}.") else ""


def movable_embedding(model: Any) -> str:
    """The name of the input embedding, unless the head needs it on the card."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    tied = {it for pair in model.all_tied_weights_keys.items() for it in pair}
    return name if isinstance(embedding, nn.Embedding) and f"{name}.weight" not in tied else ""


def measure(
    model: Any, path: str, quantizer: Any, width: float | None = None, linear: float | None = None
) -> ModelSizes:
    """For a model that has no weights yet.

    `width` caps the bytes of every number, and `linear` those of the layers' linear weights.
    """
    embedding = movable_embedding(model)

    def size_of(name: str, tensor: Tensor) -> int:
        each = quantizer.param_element_size(model, name, tensor) if quantizer else tensor.itemsize
        each = min(_FOUR_BITS if each < 1 else each, width or each)
        if linear and _layer_of(name, path) and tensor.dim() == 2:
            each = min(each, linear)
        return int(each * tensor.numel())

    layers, shared, movable = [0] * len(model.get_submodule(path)), 0, 0
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if index := _layer_of(name, path):
            layers[int(index)] += size_of(name, tensor)
        elif name not in model.all_tied_weights_keys:
            shared += size_of(name, tensor)
            movable += size_of(name, tensor) if name == f"{embedding}.weight" else 0
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[0]
    hidden = getattr(config, "hidden_size", None) or 0
    heads = getattr(config, "num_attention_heads", None) or 1
    keys = getattr(config, "num_key_value_heads", None) or heads
    head = getattr(config, "head_dim", None) or hidden // heads
    tokens = min(_TOKENS, max(getattr(config, "max_position_embeddings", None) or 0, 0) or _TOKENS)
    column = int(tokens * min(model.config.dtype.itemsize, width or 8))
    return ModelSizes(
        tuple(layers), shared, movable, 2 * keys * head * column, _HIDDEN_STATES * hidden * column
    )


def smaller_sizes(model: Any, path: str, quantizer: Any) -> dict[str, ModelSizes]:
    half = "dtype=torch.float16"
    quantized = f"{half}, quantization_config=BitsAndBytesConfig(load_in_{{}}bit=True)"
    return {
        half: measure(model, path, quantizer, 2),
        quantized.format(8): measure(model, path, quantizer, 2, 1),
        quantized.format(4): measure(model, path, quantizer, 2, _FOUR_BITS),
    }


def free_memory(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        if sys.platform == "win32":  # There an over-full card turns slow, instead of failing.
            share = (free + torch.cuda.memory_reserved(device)) / total
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
        return free
    available = psutil.virtual_memory().available
    if device.type == "mps":
        torch.mps.empty_cache()
        left = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return min(available, left)
    return available
