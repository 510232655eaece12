"""One pass through the layers, and its backward pass.

The hidden state goes from each rank to the next, and from the last to all. Its gradient starts on
the first rank, whose head is the final one, and goes round the other way.
"""

import zlib
from collections import Counter
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.utils.output_capturing import _active_collector

from nbdist.errors import NbdistError
from nbdist.features.spread.connection import Connection
from nbdist.features.spread.pipeline import Pipeline
from nbdist.group.models.random_states import random_states, set_random_states

Gradients = Sequence[Tensor | None]


def cannot_cut(why: str) -> NbdistError:
    return NbdistError(
        f"This model cannot be spread: {why}. Only the hidden state passes from rank to rank. "
        "Use another model, or load this one on one machine."
    )


class RemoteOutput(Tensor):
    """Stands for what a layer returned on another rank. It has only a shape, dtype and device."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ in ("__get__", "size", "dim", "to", "contiguous"):
                result = func(*args, **kwargs or {})
                if result is args[0] or not isinstance(result, Tensor):
                    return result
        raise cannot_cut("a layer's output is needed elsewhere than at the next layer's input")


class _Cut(torch.autograd.Function):
    """Ties `outputs`, which another rank made, to the `inputs` that this rank sent."""

    @staticmethod
    def forward(
        ctx: Any, backward: Callable[[Gradients], Gradients], outputs: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.exchange = backward
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.exchange(gradients)


class _BackwardPass:
    """Holds no tensor, since autograd's graph holds it."""

    def __init__(self, pipeline: Pipeline, connection: Connection, hidden: Tensor) -> None:
        self._pipeline, self._connection = pipeline, connection
        self._device, self._reaches_embedding = hidden.device, hidden.requires_grad
        self._previous, self._next = _neighbours(pipeline)

    def into_layers(self, gradients: Gradients) -> Gradients:
        pipeline = self._pipeline
        pipeline.backward_passes += 1
        if self._next is None:
            return gradients
        if pipeline.rank == pipeline.first:
            self._send([pipeline.last], gradients)
        return self._receive(self._next)

    def out_of_layers(self, gradients: Gradients) -> Gradients:
        """All ranks wait for the first, so that none steps after a pass that failed."""
        pipeline = self._pipeline
        if pipeline.rank == pipeline.first:
            gradients = [gradients[0] if self._reaches_embedding else None]
            self._send(self._connection.others, gradients)
        else:
            self._send([] if self._previous is None else [self._previous], gradients)
            gradients = self._receive(pipeline.first)
        self._connection.flush()
        return gradients[0], None

    def _send(self, ranks: list[int], gradients: Gradients) -> None:
        self._connection.send(ranks, "backward pass", (self._pipeline.loss_scale, gradients))

    def _receive(self, rank: int) -> Gradients:
        scale, gradients = self._connection.receive(rank, "backward pass", self._device)
        if scale != self._pipeline.loss_scale:
            raise NbdistError(
                f"The loss is scaled by {scale:g} on rank {rank}, but by "
                f"{self._pipeline.loss_scale:g} on rank {self._pipeline.rank}. Use bfloat16 or "
                "full precision if a rank has no card, or make a new GradScaler on all ranks."
            )
        return gradients


class ForwardPass:
    def __init__(
        self, pipeline: Pipeline, connection: Connection, arguments: dict[str, Any], training: bool
    ) -> None:
        self._pipeline, self._connection, self._training = pipeline, connection, training
        self._arguments = dict(arguments)
        self._layers = pipeline.layers
        self._previous, self._next = _neighbours(pipeline)
        self._done = 0
        self._width: int | None = None  # Of the tuple that a layer returns, if it returns one.
        self._keys_left: list[list[Any]] = []
        self._random_states: dict[str, bytes] = {}
        self._backward: _BackwardPass | None = None
        self._cache: Any = None
        self._hidden: Tensor  # What this rank's first layer takes, and later the last one's output.
        self._remote: Tensor

    def run_layer(self, index: int, layer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        own, is_last = self._pipeline.own, index == len(self._layers) - 1
        hidden, *others = args or [kwargs.get("hidden_states")]
        others += [value for name, value in kwargs.items() if name != "hidden_states"]
        if index != self._done or not isinstance(hidden, Tensor):
            raise cannot_cut("its layers do not run once each, in order, on one hidden state")
        self._done += 1
        if index == 0:
            self._begin(hidden, others)
        if torch.is_grad_enabled() and any(map(_needs_gradient, tree_leaves(others))):
            raise cannot_cut(
                "its layers take a second input that needs a gradient, which LoRA or "
                "torch.no_grad() may avoid"
            )
        if index and (index not in own or index == own.start) and hidden is not self._remote:
            raise cannot_cut("a layer does not take the output of the one before")
        extras = [self._remote] * ((self._width or 1) - 1)
        if index in own:
            hidden = self._hidden if index == own.start else hidden
            if args:
                args = hidden, *args[1:]
            else:
                kwargs["hidden_states"] = hidden
            hidden, *extras = self._run_own(partial(layer, *args, **kwargs), others)
            if index == own[-1]:
                self._leave(hidden)
        if is_last:
            hidden = self._hidden
        elif index not in own[:-1]:
            hidden = self._remote
        return (hidden, *extras) if self._width else hidden

    def _run_own(self, layer: Callable[[], Any], others: list[Any]) -> Any:
        """A layer may leave values for later ones in a dict. Another rank's fail when used."""
        # This runs for each layer of each token, and `isinstance` is slow for an abstract class.
        dicts = [it for it in others if hasattr(it, "keys") and isinstance(it, MutableMapping)]
        lists = [(value, len(value)) for value in others if isinstance(value, list)]
        for shared, keys in zip(dicts, self._keys_left, strict=False):
            shared.update({key: self._remote for key in keys if key not in shared})
        output = layer()
        if any(len(value) != length for value, length in lists):
            raise cannot_cut("a layer leaves values for later ones")
        self._keys_left = [list(shared) for shared in dicts]
        self._width = len(output) if isinstance(output, tuple | list) else None
        return output if self._width else [output]

    def check_finished(self) -> None:
        if self._done != len(self._layers):
            raise cannot_cut(f"only {self._done} of its {len(self._layers)} layers ran")

    def _begin(self, hidden: Tensor, others: list[Any]) -> None:
        pipeline = self._pipeline
        self._remote = hidden.detach().as_subclass(RemoteOutput)
        cache = next((value for value in others if isinstance(value, Cache)), None)
        self._cache = getattr(cache, "self_attention_cache", cache)
        if torch.is_grad_enabled():
            self._prepare_backward(hidden)
        self._mark_cache(range(pipeline.own.start if pipeline.own else len(self._layers)), hidden)
        if pipeline.rank == pipeline.first:
            state = [hidden, _collected()]
        else:
            source = pipeline.last if self._previous is None else self._previous
            state = self._receive(source, hidden.device)
        if self._backward:
            # The anchor makes a rank that has nothing to train take part all the same.
            anchor = torch.zeros(0, device="cpu", requires_grad=True)
            state = _cut(self._backward.out_of_layers, state, [hidden, anchor])
            pipeline.backward_passes += not pipeline.own
        self._adopt(state)

    def _prepare_backward(self, hidden: Tensor) -> None:
        trained = {
            f"{index}.{name}": weight
            for index, layer in enumerate(self._layers)
            for name, weight in layer.named_parameters()
            if weight.requires_grad
        }
        if max(Counter(map(id, trained.values())).values(), default=0) > 1:
            raise cannot_cut("several layers share a weight that is being trained")
        entries = getattr(self._cache, "layers", ())
        if any(_needs_gradient(getattr(entry, "keys", None)) for entry in entries):
            raise cannot_cut("gradients would flow into the cache, as in prefix tuning")
        self._arguments["the weights to train"] = zlib.crc32(" ".join(trained).encode())
        self._pipeline.loss_scale = 1.0
        if trained or hidden.requires_grad:
            self._backward = _BackwardPass(self._pipeline, self._connection, hidden)

    def _leave(self, hidden: Tensor) -> None:
        pipeline, sent = self._pipeline, [hidden, _collected()]
        is_last = pipeline.rank == pipeline.last
        if self._training:  # So dropout draws as on one card, and loaders shuffle alike.
            self._random_states |= random_states(hidden.device)
        message = self._arguments, self._width, self._keys_left, self._random_states, sent
        targets = self._connection.others if is_last else [self._next]
        self._connection.send(targets, "forward pass", message)  # type: ignore[arg-type]
        self._mark_cache(range(pipeline.own.stop, len(self._layers)), hidden)
        state = sent if is_last else self._receive(pipeline.last, hidden.device)
        if self._backward:
            state = _cut(self._backward.into_layers, state, _tensors(sent))
        self._adopt(state)

    def _receive(self, rank: int, device: torch.device) -> list[Any]:
        message = self._connection.receive(rank, "forward pass", device)
        arguments, self._width, self._keys_left, self._random_states, state = message
        self._pipeline.compare(self._arguments, rank, arguments)
        set_random_states(self._random_states, device)
        return state

    def _adopt(self, state: list[Any]) -> None:
        self._hidden, collected = state
        if collected:
            _active_collector.get().update(collected)

    def _mark_cache(self, indices: range, hidden: Tensor) -> None:
        """Positions and masks come from the length of any layer's cache, so each needs one."""
        if (cache := self._cache) is None:
            return
        rows, length = hidden.shape[:2]
        mark = hidden.new_zeros(rows, 1, length, 1)
        layers: list[Any] = list(self._layers)
        for index in (slot for at in indices for slot in layers[at].spread_cache_slots):
            entry: Any = cache.layers[index] if index < len(cache.layers) else None
            if hasattr(entry, "update_conv_state"):
                entry.update_conv_state(mark[..., 0])
            if isinstance(entry, CacheLayerMixin) and entry.is_compileable and entry.is_initialized:
                held: Any = entry.keys, entry.values  # A static cache has its shape already.
                shapes = [(rows, it.shape[1], length, it.shape[3]) for it in held]
                cache.update(*map(held[0].new_zeros, shapes), index)
            elif isinstance(entry, CacheLayerMixin) or cache.layer_class_to_replicate:
                cache.update(mark, mark, index)


def cache_slots(layer: nn.Module, index: int) -> list[int]:
    """A layer that has two attention blocks has two places in the cache."""
    numbers = {getattr(module, "layer_idx", None) for module in list(layer.modules())[1:]}
    return sorted(number for number in numbers if isinstance(number, int)) or [index]


def _neighbours(pipeline: Pipeline) -> tuple[int | None, int | None]:
    """The first rank follows the last. A rank has none if it holds no layer, or all of them."""
    stages = pipeline.stages
    if not pipeline.own or len(stages) == 1:
        return None, None
    at = stages.index(pipeline.rank)
    return stages[at - 1], stages[(at + 1) % len(stages)]


def _collected() -> dict[str, list[Any]]:
    """What the layers have given so far for `output_hidden_states`, `output_router_logits` etc."""
    lists = _active_collector.get() or {}
    return {name: values for name, values in lists.items() if isinstance(values, list)}


def _tensors(state: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]


def _cut(backward: Callable[[Gradients], Gradients], state: Any, inputs: list[Tensor]) -> Any:
    leaves, shape = tree_flatten(state)
    tied = iter(_Cut.apply(backward, _tensors(state), *inputs))
    return tree_unflatten([next(tied) if isinstance(it, Tensor) else it for it in leaves], shape)


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
