"""What a spread model's modules share: its ranks in order, and the call that is under way.

Each rank has all of the model's modules, but the layers of other ranks are on the meta device.
What lies outside the layers, such as the embedding and the head, is on every rank. The first rank
that has layers is `first`: its copy of those weights, its loss and its choice of token are final.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nbdist.errors import CollectiveMismatch, NbdistError
from nbdist.features.spread import inputs
from nbdist.features.spread.connection import Connection
from nbdist.features.spread.members import Members
from nbdist.group.models.training_state import checksum
from nbdist.ranks import name_with_hosts
from nbdist.wording import first_few

pipelines: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


@dataclass
class ModelCall:
    """From the outermost entry into the model, such as `generate`, to its return."""

    connection: Connection
    settings: dict[str, Any] = field(default_factory=dict)  # Compared in the next forward pass.
    arguments: dict[str, Any] | None = None  # Those of the forward pass that is running.
    forward_pass: Any = None
    shares_tokens: bool = False  # Then the ranks need not agree on the logits.
    is_finished: bool = False
    is_gathered: bool = False
    is_checkpoint: bool = False  # What is saved is for Trainer to resume from.


class Pipeline:
    def __init__(self, members: Members, layers: nn.ModuleList) -> None:
        self.members, self.rank = members, members.rank
        self.own = members.layers[self.rank]
        self.stages = [rank for rank, own in members.layers.items() if own]
        self.first, self.last, self.writer = self.stages[0], self.stages[-1], members.ranks[0]
        self.loss_scale = 1.0  # What a GradScaler multiplied the last loss by.
        self.backward_passes = 0
        self._layers = weakref.ref(layers)  # `del model` must free the memory at once.
        self._thread = threading.local()
        self._checksums: dict[str, tuple[object, int]] = {}
        self._equalized: object = None
        pipelines.add(self)

    def __reduce__(self) -> NoReturn:
        raise NbdistError(
            "A spread model cannot be copied or pickled, since no rank has all of it. Call "
            "save_pretrained on every rank, or nbdist.spread again for a second model."
        )

    @property
    def layers(self) -> nn.ModuleList:
        return self._layers() or nn.ModuleList()

    @property
    def current(self) -> ModelCall | None:
        return getattr(self._thread, "call", None)

    @contextlib.contextmanager
    def call(self, activity: str, model: nn.Module | None = None) -> Iterator[ModelCall]:
        """Joins the call that is under way, if any. With `model`, its shared weights are used."""
        if self.current:
            yield self.current
            return
        call = ModelCall(self.members.connect(activity))
        try:
            self._thread.call = call
            if model is not None:
                self._equalize(model, call.connection)
            yield call
            call.connection.flush()
        finally:
            self._thread.call = None

    def compare(self, ours: Mapping[str, Any], rank: int, theirs: Mapping[str, Any]) -> None:
        if names := inputs.differences(ours, theirs):
            pair = (name_with_hosts([it], self.members.hosts) for it in sorted([rank, self.rank]))
            advice = "With `%%distributed --together` the ranks also draw the same random numbers."
            if {"cache", "past_key_values"}.issuperset(names):
                advice = "If you passed no cache, this model's kind of cache cannot be spread."
            raise CollectiveMismatch(
                f"The spread model got different inputs on {' and '.join(pair)}: they differ in "
                f"{first_few(names)}. Pass the same on every rank. {advice}"
            )

    def owners(self) -> dict[int, int]:
        """The rank that holds each of the layers' parameters, by its `id`."""
        return {
            id(parameter): rank
            for rank, own in self.members.layers.items()
            for layer in list(self.layers)[own.start : own.stop]
            for parameter in layer.parameters()
        }

    def shared_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Those outside the layers. Quantized ones are left out, as they never change."""
        found: dict[Tensor, str] = {}
        for prefix, module in model.named_modules(memo={self.layers}):
            for name, weight in module.named_parameters(prefix, recurse=False):
                if weight.is_floating_point() and not hasattr(weight, "quant_state"):
                    found.setdefault(weight, name)
        return {name: weight for weight, name in found.items()}

    def checksums(self, weights: Mapping[str, Tensor]) -> dict[str, int]:
        for name, weight in weights.items():
            # A fused optimizer may leave `_version` as it was.
            steps = self.backward_passes if weight.requires_grad else 0
            state = weight.data_ptr(), weight.is_inference() or weight._version, steps
            if self._checksums.get(name, [None])[0] != state:
                self._checksums[name] = state, checksum([weight])
        return {name: self._checksums[name][1] for name in weights}

    def _equalize(self, model: nn.Module, connection: Connection) -> None:
        """Each rank trains its own copy of the shared weights, and cards round differently.

        They can be a GB, so they are not sent between one training step and the next.
        """
        weights = self.shared_weights(model)
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        occasion = self.members.cell, connection.activity, torch.is_grad_enabled(), shapes
        if occasion == self._equalized and connection.activity == "forward":
            return
        answers = connection.all_gather("shared weights", (shapes, self.checksums(weights)))
        for rank, (theirs, _) in answers.items():
            if names := inputs.differences(shapes, theirs):
                raise CollectiveMismatch(
                    f"The spread model is no longer the same on ranks {self.rank} and {rank}: see "
                    f"{first_few(names)}. Make each change to it on every rank."
                )
        for name, weight in weights.items():
            final = answers[self.first][1][name]
            stale = [rank for rank, (_, sums) in answers.items() if sums[name] != final]
            if self.rank == self.first:
                connection.send(stale, name, weight)
            elif self.rank in stale:
                weight.data.copy_(connection.receive(self.first, name))
                del self._checksums[name]
        self._equalized = occasion


def pipeline_of(model: nn.Module) -> Pipeline | None:
    """Of a spread model, or of anything that wraps one."""
    found = (vars(module).get("spread_pipeline") for module in model.modules())
    return next(filter(None, found), None) if pipelines else None


def owners_of(parameters: Iterable[Tensor]) -> tuple[Pipeline | None, dict[int, int]]:
    """A model whose layers have some of those, and the rank that holds each such one, by `id`."""
    found = None
    owners: dict[int, int] = {}
    wanted = set(map(id, parameters)) if pipelines else set()
    for pipeline in sorted(pipelines, key=lambda it: it.members.name):
        if theirs := {key: rank for key, rank in pipeline.owners().items() if key in wanted}:
            found = pipeline
            owners |= theirs
    return found, owners
