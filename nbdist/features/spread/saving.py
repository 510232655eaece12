"""Gathering a model and its optimizer's state, so that what is saved is whole."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbdist.features.spread.connection import Connection
from nbdist.features.spread.pipeline import Pipeline, owners_of, pipeline_of
from nbdist.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap("peft.peft_model:PeftModel.save_pretrained", save_pretrained)
    patches.wrap("torch.optim.optimizer:Optimizer.state_dict", _optimizer_state_dict)


def save_pretrained(plain: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    if (pipeline := pipeline_of(model)) is None:
        return plain(model, *args, **kwargs)
    with gathered(pipeline, model):
        if pipeline.rank == pipeline.writer:
            plain(model, *args, **kwargs)


@contextlib.contextmanager
def gathered(pipeline: Pipeline, model: Any = None, optimizer: Any = None) -> Iterator[None]:
    """Meanwhile the writer has whole state dicts, and may save them without the other ranks."""
    if pipeline.current and pipeline.current.is_gathered:
        yield
        return
    with pipeline.call("save_pretrained", model) as call, contextlib.ExitStack() as stack:
        if model is not None:
            _gather_layers(pipeline, model, call.connection, stack)
        if optimizer is not None:
            _gather_state(optimizer, [pipeline.writer], call.connection, stack)
        call.is_gathered = True
        stack.callback(setattr, call, "is_gathered", False)
        yield
        call.connection.broadcast(pipeline.writer, "end", None)  # The files exist from here on.


def _gather_layers(
    pipeline: Pipeline, model: Any, connection: Connection, stack: contextlib.ExitStack
) -> None:
    is_adapted = hasattr(model, "active_peft_config") or vars(model).get("_hf_peft_config_loaded")
    # PEFT saves only what has an adapter's name in its own, and perhaps the biases.
    wanted = [*(f".{name}" for name in model.peft_config), "bias"] if is_adapted else [""]
    for rank, own in pipeline.members.layers.items():
        for index in own if rank != pipeline.writer else ():
            layer = pipeline.layers[index]
            if pipeline.rank == rank:
                state = layer.state_dict().items()
                part = {name: it for name, it in state if any(word in name for word in wanted)}
                connection.send([pipeline.writer], "layer", part)
                connection.flush()
            elif pipeline.rank == pipeline.writer:
                stack.callback(vars(layer).pop, "spread_gathered", None)
                vars(layer)["spread_gathered"] = connection.receive(rank, "layer")


def _gather_state(
    optimizer: Any, targets: Sequence[int], connection: Connection, stack: contextlib.ExitStack
) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    _, owners = owners_of(weights)
    for rank in connection.ranks:
        theirs = [weight for weight in weights if owners.get(id(weight)) == rank]
        if rank == connection.rank:
            states = [optimizer.state.get(weight) for weight in theirs]
            connection.send([it for it in targets if it != rank], "optimizer", states)
        elif connection.rank in targets:
            for weight, state in zip(theirs, connection.receive(rank, "optimizer"), strict=True):
                stack.callback(optimizer.state.pop, weight, None)
                if state:
                    optimizer.state[weight] = state


def _optimizer_state_dict(plain: Callable[..., Any], optimizer: Any) -> Any:
    pipeline, _ = owners_of(it for group in optimizer.param_groups for it in group["params"])
    if pipeline is None or (pipeline.current and pipeline.current.is_gathered):
        return plain(optimizer)
    with pipeline.call("optimizer.state_dict") as call, contextlib.ExitStack() as stack:
        _gather_state(optimizer, pipeline.members.ranks, call.connection, stack)
        return plain(optimizer)
