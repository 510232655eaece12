"""Gathering a model and its optimizer's state, so that what is saved is whole.

What arrives goes to the disk at once, so no rank needs memory for more than one file of weights.
"""

import contextlib
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from nbdist.errors import NbdistError
from nbdist.features.spread.connection import Connection
from nbdist.features.spread.pipeline import Pipeline, owners_of, pipeline_of
from nbdist.features.spread.spooling import spooled
from nbdist.patches import Patches

_SHARD = "2GB"  # Saving and resuming hold one in host memory. transformers' default is 50GB.
_LAYER = re.compile(r".*?\.\d+\.|")

State = dict[str, Tensor]


def install(patches: Patches) -> None:
    patches.wrap("peft.peft_model:PeftModel.save_pretrained", save_pretrained)
    patches.wrap("torch.optim.optimizer:Optimizer.state_dict", _optimizer_state_dict)


def save_pretrained(
    plain: Callable[..., None], model: Any, save_directory: Any, *args: Any, **kwargs: Any
) -> None:
    if (pipeline := pipeline_of(model)) is None:
        return plain(model, save_directory, *args, **kwargs)
    if kwargs.get("state_dict") is not None and not _is_gathered(pipeline):
        raise NbdistError("No rank has a spread model's whole state_dict: save without that one.")
    with gathered(pipeline, Path(save_directory), model):
        if pipeline.rank == pipeline.writer:
            plain(model, save_directory, *args, **kwargs)


def write_shards(
    plain: Callable[..., None], model: Any, save_directory: Any, *args: Any, **kwargs: Any
) -> None:
    """transformers' own `save_pretrained`, on the rank that has gathered the model."""
    from transformers import core_model_loading, modeling_utils

    folder = Path(save_directory)

    def revert_by_layer(model: Any, state: State) -> State:
        """The stored form of a mixture of experts is a copy of nearly all of it."""
        layers: dict[str, State] = defaultdict(dict)
        for name, tensor in state.items():
            layers[_LAYER.findall(name)[0]][name] = tensor
        on_host = ({name: it.cpu() for name, it in layer.items()} for layer in layers.values())
        return dict(ChainMap(*spooled((revert(model, it) for it in on_host), folder)[::-1]))

    defaults: dict[str, Any] = {"max_shard_size": _SHARD} if len(args) < 4 else {}
    if model.spread_pipeline.current.is_checkpoint:
        defaults["save_original_format"] = False  # Trainer resumes without converting back.
    with Patches() as patches:
        conversions = model._weight_conversions
        if any(isinstance(it, core_model_loading.WeightConverter) for it in conversions):
            revert = patches.set(modeling_utils, "revert_weight_conversion", revert_by_layer)
        plain(model, save_directory, *args, **defaults | kwargs)
    # transformers leaves an earlier save's single file, and would load that instead of the shards.
    name = ".".join(filter(None, ["model", kwargs.get("variant")]))
    if any(folder.glob(f"{name}-00001-of-*.safetensors")):
        (folder / f"{name}.safetensors").unlink(missing_ok=True)


@contextlib.contextmanager
def gathered(
    pipeline: Pipeline, folder: Path, model: Any = None, optimizer: Any = None
) -> Iterator[None]:
    """Meanwhile the writer has whole state dicts, and may save them without the other ranks."""
    if _is_gathered(pipeline):
        yield
        return
    with pipeline.call("save_pretrained", model) as call, contextlib.ExitStack() as stack:
        if model is not None:
            _gather_layers(pipeline, model, call.connection, folder, stack)
        if optimizer is not None:
            _gather_state(optimizer, [pipeline.writer], call.connection, folder, stack)
        call.is_gathered = True
        stack.callback(setattr, call, "is_gathered", False)
        yield
        call.connection.broadcast(pipeline.writer, "end", None)  # The files exist from here on.


def _is_gathered(pipeline: Pipeline) -> bool:
    return bool(pipeline.current and pipeline.current.is_gathered)


def _gather_layers(
    pipeline: Pipeline,
    model: Any,
    connection: Connection,
    folder: Path,
    stack: contextlib.ExitStack,
) -> None:
    if pipeline.rank != pipeline.writer:
        is_peft = hasattr(model, "active_peft_config") or vars(model).get("_hf_peft_config_loaded")
        # PEFT saves only what has an adapter's name in its own, and perhaps the biases.
        wanted = [*(f".{name}" for name in model.peft_config), "bias"] if is_peft else [""]
        for index in pipeline.own:
            state = pipeline.layers[index].state_dict().items()
            part = {name: it for name, it in state if any(word in name for word in wanted)}
            connection.send([pipeline.writer], "layer", part)
            connection.flush()
        return
    layers = pipeline.members.layers
    senders = {index: rank for rank in connection.others for index in layers[rank]}
    parts = spooled((connection.receive(rank, "layer") for rank in senders.values()), folder)
    for index, part in zip(senders, parts, strict=True):
        stack.callback(vars(pipeline.layers[index]).pop, "spread_gathered", None)
        vars(pipeline.layers[index])["spread_gathered"] = part


def _gather_state(
    optimizer: Any,
    targets: Sequence[int],
    connection: Connection,
    folder: Path | None,
    stack: contextlib.ExitStack,
) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    _, owners = owners_of(weights)
    for rank in connection.ranks:
        theirs = [weight for weight in weights if owners.get(id(weight)) == rank]
        if rank == connection.rank:
            for weight in theirs:
                receivers = (it for it in targets if it != rank)
                connection.send(receivers, "optimizer", optimizer.state.get(weight))
                connection.flush()
        elif connection.rank in targets:
            states = spooled((connection.receive(rank, "optimizer") for _ in theirs), folder)
            for weight, state in zip(theirs, states, strict=True):
                stack.callback(optimizer.state.pop, weight, None)
                if state:
                    optimizer.state[weight] = state


def _optimizer_state_dict(plain: Callable[..., Any], optimizer: Any) -> Any:
    pipeline, _ = owners_of(it for group in optimizer.param_groups for it in group["params"])
    if pipeline is None or _is_gathered(pipeline):
        return plain(optimizer)
    with pipeline.call("optimizer.state_dict") as call, contextlib.ExitStack() as stack:
        _gather_state(optimizer, pipeline.members.ranks, call.connection, None, stack)
        return plain(optimizer)
