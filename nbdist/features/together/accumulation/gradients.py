"""Adding up what the ranks' batches leave in a model: gradients, and BatchNorm's statistics.

The sums are made in host memory, in the order of the ranks. So they need no room on a card, and
come out the same on every machine.
"""

import functools
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from nbdist.group import four_bits
from nbdist.group.transport.staging import memory_of


class GradientSum:
    """`take` and `add` in each round of a step, between `begin` and `finish`."""

    def __init__(self, compress: bool) -> None:
        self._compress = compress
        self._leftover: Tensor | None = None  # What rounding lost. It joins the next gradient.
        self._sent = b""
        self._rounded: Tensor | None = None  # What `_sent` unpacks to.
        self.scaler: torch.amp.GradScaler | None = None  # The one that scaled this step's losses.
        self.weights: Sequence[Tensor] = ()
        self._earlier: list[Tensor | None] = []
        self._total: Tensor | None = None
        self._used: set[int] = set()

    def begin(self, weights: Sequence[Tensor]) -> None:
        if list(map(id, weights)) != list(map(id, self.weights)):
            self.weights, self._leftover = weights, None
            self._dtype = functools.reduce(torch.promote_types, (it.dtype for it in weights))
            self._sizes = [weight.numel() for weight in weights]
        self._earlier = [weight.grad for weight in weights]
        self._total, self._used, self.scaler = None, set(), None
        self.discard()

    def discard(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def take(self) -> tuple[list[int], bytes]:
        """Which weights this rank's batches reached, and their gradients."""
        used = [at for at, weight in enumerate(self.weights) if weight.grad is not None]
        if not used:
            return [], b""
        dtype = torch.float32 if self._compress else self._dtype
        flat = torch.zeros(sum(self._sizes), dtype=dtype, device="cpu")
        for weight, part in self._parts(flat, set(used)):
            assert weight.grad is not None
            part.copy_(weight.grad)
        self.discard()
        if not self._compress:
            return used, cast(bytes, memory_of(flat))
        self._leftover = flat if self._leftover is None else flat.add_(self._leftover)
        self._sent = cast(bytes, memory_of(four_bits.pack(self._leftover)))
        return used, self._sent

    def keep_leftover(self) -> None:
        """While what was taken is on its way."""
        if self._sent and self._leftover is not None:
            self._rounded = self._values(self._sent)
            self._leftover -= self._rounded

    def add(self, used: Collection[int], payload: bytes) -> None:
        if not used:
            return
        if payload is self._sent and self._rounded is not None:
            flat, self._sent, self._rounded = self._rounded, b"", None
        else:
            flat = self._values(payload)
        if self._total is None:
            wide = torch.promote_types(flat.dtype, torch.float32)
            self._total = flat.to(wide, copy=not self._compress)
        else:
            self._total += flat
        self._used.update(used)

    def _values(self, payload: bytes) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # Of read-only bytes, which are only read.
            flat = torch.frombuffer(payload, dtype=torch.uint8 if self._compress else self._dtype)
        return four_bits.unpack(flat, sum(self._sizes)) if self._compress else flat

    def finish(self) -> None:
        """A weight that no batch reached keeps `grad = None`, so the optimizer passes it over."""
        for weight, earlier in zip(self.weights, self._earlier, strict=True):
            weight.grad = earlier
        total, self._total, self._earlier = self._total, None, []
        if total is None:
            return
        if self._compress and not total.sum().isfinite():  # A GradScaler will skip this step.
            self._leftover = None
        for weight, part in self._parts(total, self._used):
            if weight.grad is not None:
                weight.grad += part.to(weight.device, weight.dtype)
            elif weight.is_contiguous():
                weight.grad = part.to(weight.device, weight.dtype)
            else:  # A fused optimizer needs the weight's own strides.
                weight.grad = torch.empty_like(weight).copy_(part)

    def _parts(self, flat: Tensor, used: Collection[int]) -> Iterator[tuple[Tensor, Tensor]]:
        for at, (weight, part) in enumerate(
            zip(self.weights, flat.split(self._sizes), strict=True)
        ):
            if at in used:
                yield weight, part.view(weight.shape)


class RunningStatistics:
    """For one round. Each rank moves them from the same start, and the moves are then chained."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = [it for it in model.modules() if isinstance(it, _BatchNorm)]
        self._layers = [it for it in self._layers if it.running_mean is not None]
        self.buffers = [
            buffer
            for it in self._layers
            for buffer in (it.num_batches_tracked, it.running_mean, it.running_var)
            if buffer is not None
        ]
        self._start = self.read()

    def read(self) -> list[Tensor]:
        """For each layer its count, means and variances, on the host."""
        if not self.buffers:
            return []
        device = self.buffers[0].device
        flat = torch.cat([it.detach().reshape(-1).float().to(device) for it in self.buffers])
        return list(flat.cpu().split([1 + 2 * it.num_features for it in self._layers]))

    def chain(self, ends: Sequence[list[Tensor]]) -> None:
        """As if the ranks that reached these `ends` had run one after another."""
        for at, (layer, start) in enumerate(zip(self._layers, self._start, strict=True)):
            first = count = int(start[0])
            merged = start
            for end in (it[at] for it in ends):
                added = int(end[0]) - first
                if layer.momentum is not None:
                    merged = end + (1 - layer.momentum) ** added * (merged - start)
                elif added:  # The mean of all batches so far.
                    merged = count * merged + (first + added) * end - first * start
                    merged /= count + added
                count += added
            counter, *statistics = self.buffers[3 * at : 3 * at + 3]
            counter.data.fill_(count)
            for buffer, values in zip(statistics, merged[1:].chunk(2), strict=True):
                buffer.data.copy_(values)
