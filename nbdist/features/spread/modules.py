"""Turns a loaded model's modules into those of a spread one, by giving each a subclass.

A subclass keeps its parent's name, as FSDP2's do, and leaves the parameters' names and order alone.
So PEFT, optimizers and checkpoints see the model that one machine would have.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nbdist.errors import NbdistError
from nbdist.features.spread import generating, inputs, saving
from nbdist.features.spread.forward_pass import ForwardPass, cache_slots
from nbdist.features.spread.pipeline import Pipeline
from nbdist.group.models.random_states import random_states, set_random_states

_SHARED_OUTPUT = 1 << 20  # Larger logits stay as each rank's own head computed them.


def convert(model: Any, path: str, pipeline: Pipeline, device: torch.device) -> None:
    """`path` names the list of layers."""
    for index, layer in enumerate(pipeline.layers):
        mixin = _Layer if index in pipeline.own else _RemoteLayer
        _mix_in(layer, mixin, spread_pipeline=pipeline, spread_index=index)
        vars(layer)["spread_cache_slots"] = cache_slots(layer, index)
    _mix_in(model.get_submodule(path.rpartition(".")[0]), _Decoder, spread_pipeline=pipeline)
    if model.can_generate():
        _mix_in(model, generating.Generation)
    # With a device map, pipelines and Trainer leave the model on this rank's card.
    _mix_in(model, _Model, spread_pipeline=pipeline, hf_device_map={"": device})
    model._nbdist_spread = True  # So `--together` gives every rank every batch.


def keep_on_host(embedding: nn.Module) -> None:
    _mix_in(embedding, _HostEmbedding)


def _mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    module.__class__ = _subclass(type(module), mixin)  # type: ignore[arg-type]
    vars(module).update(attributes)


@functools.cache
def _subclass(parent: type, mixin: type) -> type:
    namespace: dict[str, Any] = {"__module__": parent.__module__, "__doc__": parent.__doc__}
    for name in ("forward", "generate", "_sample", "_beam_search"):  # Their signatures are read.
        if name in vars(mixin):
            namespace[name] = _with_signature(getattr(mixin, name), getattr(parent, name))
    return type(parent.__name__, (mixin, parent), namespace)


def _with_signature(method: Callable[..., Any], original: Any) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: method(*args, **kwargs))


class RemoteWeight(Tensor):
    """What `state_dict` has for another rank's weight. Saving it would lose that weight."""

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise NbdistError(
            "The state_dict of a spread model lacks the other ranks' layers. "
            "Call model.save_pretrained on every rank instead."
        )

    def __deepcopy__(self, memo: Any) -> "RemoteWeight":
        return self


class _StaysInPlace:
    def _apply(self: Any, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def change_dtype(tensor: Tensor) -> Tensor:
            dtype = change(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype
            return tensor if dtype == tensor.dtype else tensor.to(dtype)

        return super()._apply(change_dtype, recurse)  # type: ignore[misc]


class _HostEmbedding(_StaysInPlace):
    def forward(self: Any, ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(ids.cpu(), *args, **kwargs).to(ids.device)  # type: ignore[misc]


class _Layer:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """This is outside gradient checkpointing, so a replay sends nothing."""
        call = self.spread_pipeline.current
        if call is None or call.forward_pass is None:
            raise NbdistError("A layer of a spread model runs only as part of the model.")
        plain = super().__call__  # type: ignore[misc]
        return call.forward_pass.run_layer(self.spread_index, plain, args, kwargs)


class _RemoteLayer(_StaysInPlace, _Layer):
    spread_gathered: dict[str, Tensor] | None = None  # Its weights, while the model is saved.

    def state_dict(self: Any, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        known = len(kwargs.get("destination") or ())
        state = super().state_dict(*args, prefix=prefix, **kwargs)  # type: ignore[misc]
        for name in list(state)[known:]:
            state[name] = torch.empty_like(state[name].data).as_subclass(RemoteWeight)
        state.update({prefix + name: it for name, it in (self.spread_gathered or {}).items()})
        return state

    def _load_from_state_dict(self: Any, state: Any, prefix: str, *args: Any) -> None:
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            if prefix + name in state:
                state[prefix + name] = tensor  # Its own rank loads it.
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]


class _Decoder:
    """The module whose `forward` runs the layers."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        pipeline, plain = self.spread_pipeline, super().forward  # type: ignore[misc]
        with pipeline.call("forward", self) as call:
            arguments = call.settings | (call.arguments or _describe(self, plain, args, kwargs))
            call.settings = {}
            given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")
            tokens = next((it for it in given if it is not None), None)
            call.forward_pass = ForwardPass(
                pipeline, call.connection, arguments, self.training, tokens
            )
            try:
                output = plain(*args, **kwargs)
                call.forward_pass.check_finished()
            finally:
                call.forward_pass = None
        return output


class _Model:
    @property
    def device(self: Any) -> torch.device:
        """Where the inputs belong: not with a remote layer, or with an embedding on the host."""
        devices = (
            weight.device
            for module in self.modules()
            if not isinstance(module, _HostEmbedding)
            for weight in module.parameters(recurse=False)
            if not weight.is_meta
        )
        return next(devices, self.hf_device_map[""])

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        pipeline, plain = self.spread_pipeline, super().forward  # type: ignore[misc]
        with pipeline.call("forward", self) as call:
            call.arguments = _describe(self, plain, args, kwargs)
            try:
                output = plain(*args, **kwargs)
            finally:
                call.arguments = None
            if call.shares_tokens:
                return output
            small, room = [], _SHARED_OUTPUT
            for leaf in tree_leaves(output):
                if type(leaf) is Tensor and 4 * leaf.numel() <= room:  # dtypes may differ.
                    small.append(leaf)
                    room -= 4 * leaf.numel()
            device = self.device
            states = random_states(device) if self.training else {}
            finals, states = call.connection.broadcast(pipeline.first, "outputs", (small, states))
            if pipeline.rank != pipeline.first:
                set_random_states(states, device)
                for leaf, final in zip(small, finals, strict=True):
                    leaf.data.copy_(final)
        return output

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        plain = super().save_pretrained.__func__  # type: ignore[misc]
        saving.save_pretrained(functools.partial(saving.write_shards, plain), self, *args, **kwargs)

    def should_save_on_this_rank(self, is_main_process: bool) -> bool:
        return is_main_process  # The rank that writes need not be rank 0.


def _describe(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = inspect.signature(forward).parameters if args else ()
    modes = {"train()": module.training, "no_grad()": torch.is_grad_enabled()}
    return inputs.describe(dict(zip(names, args, strict=False)) | kwargs | modes)
