"""One pass through the layers, and its backward pass.

The hidden state goes from each rank to the next, and from the last to all. Its gradient starts on
the first rank, whose head is the final one, and goes round the other way.
"""

import operator
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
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
from nbdist.features.spread.side_inputs import SharedDicts, TrainedInputs, is_dict, needs_gradient
from nbdist.group.models.random_states import random_states, set_random_states
from nbdist.group.torch_autograd import backward_pass_id

Gradients = Sequence[Tensor | None]


def cannot_cut(why: str) -> NbdistError:
    return NbdistError(
        f"This model cannot be spread: {why}. Use another model, or load this one on one machine."
    )


class RemoteOutput(Tensor):
    """Stands for what a layer returned on another rank. It has only a shape, dtype and device."""

    slices: tuple[Any, ...] = ()  # Taken since, and repeated by the rank that gets the values.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func.__name__ in ("__get__", "size", "dim", "to", "contiguous"):
                result = func(*args, **kwargs or {})
                if result is args[0] or not isinstance(result, Tensor):
                    return result
            elif func.__name__ == "__getitem__" and not _tensors(args[1]):
                # It also stands for a layer's other results, whose shape or type differs.
                with suppress(IndexError, TypeError):
                    part = func(*args).as_subclass(cls)
                    part.slices = *args[0].slices, args[1]
                    return part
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

    def __init__(self, pipeline: Pipeline, connection: Connection, inputs: list[Tensor]) -> None:
        self._pipeline, self._connection = pipeline, connection
        self._device, self._wanted = inputs[0].device, [it.requires_grad for it in inputs]
        self._id: int | None = None
        self._previous, self._next = _neighbours(pipeline)

    def into_layers(self, gradients: Gradients) -> Gradients:
        pipeline = self._pipeline
        pipeline.backward_passes += 1
        self._id = backward_pass_id()
        if self._next is None:
            return gradients
        if pipeline.rank == pipeline.first:
            self._send([pipeline.last], gradients)
        return self._receive(self._next)

    def out_of_layers(self, gradients: Gradients) -> Gradients:
        """All ranks wait for the first, so that none steps after a pass that failed."""
        pipeline = self._pipeline
        if pipeline.own and self._id != backward_pass_id():
            raise NbdistError(
                "This backward pass began inside a spread model's layers. Call backward on the "
                "model's output, and use gradient checkpointing with use_reentrant=False."
            )
        if pipeline.rank == pipeline.first:
            gradients = [gradients[at] if it else None for at, it in enumerate(self._wanted)]
            self._send(self._connection.others, gradients)
        else:
            self._send([] if self._previous is None else [self._previous], gradients)
            gradients = self._receive(pipeline.first)
        self._connection.flush()
        return *gradients, None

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
        self,
        pipeline: Pipeline,
        connection: Connection,
        arguments: dict[str, Any],
        training: bool,
        tokens: Any,
    ) -> None:
        """`tokens` are the ids or the embeddings that the pass began with."""
        self._pipeline, self._connection, self._training = pipeline, connection, training
        self._arguments, self._tokens = dict(arguments), tokens
        self._layers = pipeline.layers
        self._previous, self._next = _neighbours(pipeline)
        self._done = 0
        self._width: int | None = None  # Of the tuple that a layer returns, if it returns one.
        self._random_states: dict[str, bytes] = {}
        self._backward: _BackwardPass | None = None
        self._cache: Any = None
        self._hidden: Tensor  # What this rank's first layer takes, and later the last one's output.
        self._remote: Tensor
        self._trained: TrainedInputs
        self._dicts: SharedDicts
        self._after_layer: SharedDicts

    def run_layer(self, index: int, layer: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        own, is_last = self._pipeline.own, index == len(self._layers) - 1
        hidden, *others = args or [kwargs.get("hidden_states")]
        others += [value for name, value in kwargs.items() if name != "hidden_states"]
        if index != self._done or not isinstance(hidden, Tensor):
            raise cannot_cut("its layers do not run once each, in order, on one hidden state")
        self._done += 1
        if index == 0:
            self._begin(hidden, others)
        elif any(self._after_layer.left(with_values=False)):
            # Each rank would repeat the change, on values that came from a later layer.
            raise cannot_cut("it changes its layers' shared values between two layers")
        if torch.is_grad_enabled() and not all(map(self._keeps_gradient, others)):
            raise cannot_cut(
                "its layers take a second input that needs a gradient, which LoRA or "
                "torch.no_grad() may avoid"
            )
        if index and (index not in own or index == own.start) and hidden is not self._remote:
            self._take_slice(hidden, is_own=index in own)
        extras = [self._remote] * ((self._width or 1) - 1)
        if index in own:
            hidden = self._hidden if index == own.start else hidden
            if args:
                args = hidden, *args[1:]
            else:
                kwargs["hidden_states"] = hidden
            if self._trained.originals:
                args = args[0:1] + tuple(map(self._trained.substitute, args[1:]))
                kwargs = {name: self._trained.substitute(it) for name, it in kwargs.items()}
            hidden, *extras = self._run_own(partial(layer, *args, **kwargs), others)
            if index == own[-1]:
                self._leave(hidden)
        if is_last:
            hidden = self._hidden
        elif index not in own[:-1]:
            hidden = self._remote
        self._after_layer = self._dicts.from_now()
        return (hidden, *extras) if self._width else hidden

    def _keeps_gradient(self, value: Any) -> bool:
        if self._trained.covers(value):
            return True
        if self._dicts.covers(value):
            value = self._dicts.originals
        return not any(map(needs_gradient, tree_leaves(value)))

    def _take_slice(self, hidden: Tensor, is_own: bool) -> None:
        """Between two layers, a model may drop the tokens whose logits nobody wants."""
        if not isinstance(hidden, RemoteOutput):
            raise cannot_cut("a layer does not take the output of the one before")
        if is_own:
            self._hidden = reduce(operator.getitem, hidden.slices, self._hidden)
        self._remote = hidden.as_subclass(RemoteOutput)

    def _run_own(self, layer: Callable[[], Any], others: list[Any]) -> Any:
        lengths = [(it, len(it)) for it in others if isinstance(it, list) or is_dict(it)]
        output = layer()
        if any(len(it) != length and not self._dicts.covers(it) for it, length in lengths):
            raise cannot_cut("a layer leaves values for later ones")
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
        # A hidden state with more dimensions does not show which are the batch and the length.
        if hidden.dim() == 3 or not isinstance(self._tokens, Tensor):
            self._tokens = hidden
        self._trained, self._dicts = TrainedInputs(others), SharedDicts(others)
        inputs = [hidden, *self._trained.originals]
        if torch.is_grad_enabled():
            self._prepare_backward(inputs)
        self._mark_cache(range(pipeline.own.start if pipeline.own else len(self._layers)), hidden)
        if pipeline.rank == pipeline.first:
            state = [hidden, inputs[1:], self._dicts.left(with_values=True), _collected()]
        else:
            source = pipeline.last if self._previous is None else self._previous
            state = self._receive(source, hidden.device)
        if self._backward:
            # The anchor makes a rank that has nothing to train take part all the same.
            anchor = torch.zeros(0, device="cpu", requires_grad=True)
            state = _cut(self._backward.out_of_layers, state, [*inputs, anchor])
            pipeline.backward_passes += not pipeline.own
        self._adopt(state)

    def _prepare_backward(self, inputs: list[Tensor]) -> None:
        trained = {
            f"{index}.{name}": weight
            for index, layer in enumerate(self._layers)
            for name, weight in layer.named_parameters()
            if weight.requires_grad
        }
        if max(Counter(map(id, trained.values())).values(), default=0) > 1:
            raise cannot_cut("several layers share a weight that is being trained")
        entries = getattr(self._cache, "layers", ())
        if any(needs_gradient(getattr(entry, "keys", None)) for entry in entries):
            raise cannot_cut("gradients would flow into the cache, as in prefix tuning")
        self._arguments["the weights to train"] = zlib.crc32(f"{[*trained, len(inputs)]}".encode())
        self._pipeline.loss_scale = 1.0
        if trained or any(map(needs_gradient, inputs)):
            self._backward = _BackwardPass(self._pipeline, self._connection, inputs)

    def _leave(self, hidden: Tensor) -> None:
        pipeline = self._pipeline
        is_last = pipeline.rank == pipeline.last
        copies = [] if is_last else self._trained.copies
        sent = [hidden, copies, self._dicts.left(with_values=not is_last), _collected()]
        if self._training:  # So dropout draws as on one card, and loaders shuffle alike.
            self._random_states |= random_states(hidden.device)
        message = self._arguments, self._width, self._random_states, sent
        targets = self._connection.others if is_last else [self._next]
        self._connection.send(targets, "forward pass", message)  # type: ignore[arg-type]
        self._mark_cache(range(pipeline.own.stop, len(self._layers)), hidden)
        state = sent if is_last else self._receive(pipeline.last, hidden.device)
        if self._backward:
            backward = self._dicts.restored_for(self._backward.into_layers)
            state = _cut(backward, state, _tensors(sent))
        self._adopt(state)

    def _receive(self, rank: int, device: torch.device) -> list[Any]:
        message = self._connection.receive(rank, "forward pass", device)
        arguments, self._width, self._random_states, state = message
        self._pipeline.compare(self._arguments, rank, arguments)
        set_random_states(self._random_states, device)
        return state

    def _adopt(self, state: list[Any]) -> None:
        self._hidden, self._trained.copies, left, collected = state
        self._dicts.update(left, self._remote)
        if collected:
            _active_collector.get().update(collected)

    def _mark_cache(self, indices: range, hidden: Tensor) -> None:
        """Positions and masks come from the length of any layer's cache, so each needs one."""
        if (cache := self._cache) is None:
            return
        rows, length = self._tokens.shape[:2]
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
