"""Adding up what the ranks' batches leave in a model: gradients, and BatchNorm's statistics.

The ranks with the most work each own a slice of the gradients. All send them their part of that
slice, and each owner then sends its sum to all. So every rank gets the same numbers, and holds one
copy of the sums in host memory, however many ranks there are. Its own gradients stay as they are
until it has every sum, so the ranks can try again when one leaves.

A piece leaves as soon as the backward pass of a rank's last batch has been through its weights.
The batch may still change them, so the rank checks afterwards that it sent the final values.

Two ranks with small gradients swap all their pieces, and both add them up. That is as many bytes,
and all can leave early. Under --compress a sum would be rounded a second time, so each rank sends
all of its own to all, after the backward pass.
"""

import bisect
import functools
import itertools
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from nbdist.features.together.accumulation.lockstep import Lockstep
from nbdist.features.together.accumulation.pieces import PieceSums, divide, values_of
from nbdist.group import four_bits
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.transport.staging import dtype_name, memory_of

_MOST_SWAPPED = 32 << 20  # Bytes. More would take memory early, and outlast a backward pass.
_TIMED_EVERY = 8  # Steps. Then two ranks also own slices, since only sums show the link's speed.


class GradientSum:
    """After `begin`, a round is `assign`, batches, `scatter`, the caller's gather and `finish`."""

    def __init__(self, ranks: Lockstep, compress: bool) -> None:
        self._ranks, self._compress = ranks, compress
        self._leftover: Tensor | None = None  # What rounding lost. It joins the next gradient.
        self.scaler: torch.amp.GradScaler | None = None  # The one that scaled this step's losses.
        self.weights: Sequence[Tensor] = ()
        self._earlier: list[Tensor | None] = []
        self._hooks: list[RemovableHandle] = []
        self._sent: dict[range, int] = {}  # A checksum of each piece that left early.
        self._sends_early = True
        self._steps = 0

    def begin(self, weights: Sequence[Tensor]) -> None:
        if list(map(id, weights)) != list(map(id, self.weights)):
            self.weights, self._leftover = weights, None
            self._starts = [0, *itertools.accumulate(weight.numel() for weight in weights)]
            widest = functools.reduce(torch.promote_types, (it.dtype for it in weights))
            self._dtype = torch.float32 if self._compress else widest
            self._kind = dtype_name(widest)
            self.count = self._starts[-1]
            self.nbytes = self.count // 2 if self._compress else self.count * widest.itemsize
        self._earlier, self.scaler = [weight.grad for weight in weights], None
        self._steps += 1
        self.discard()

    def assign(self, owners: Sequence[int]) -> None:
        """Who adds up the gradients in this round. Nobody does, if another will follow."""
        self._slices = divide(self.count, owners) if owners and not self._compress else {}
        is_pair = len(self._slices) == len(self._ranks.members) == 2
        self._swaps = is_pair and self.nbytes <= _MOST_SWAPPED and self._steps % _TIMED_EVERY != 1
        if self._swaps:
            self._slices = self._everything(owners)
        others = (it for it in self._slices if it != self._ranks.rank)
        pairs = ((span, owner) for owner in others for span in self._slices[owner])
        self._owed = dict(sorted(pairs, key=lambda it: it[0].start))

    def discard(self) -> None:
        self.remove_hooks()
        self._sent = {}
        for weight in self.weights:
            weight.grad = None

    def used(self) -> list[int]:
        """The weights that this rank's batches have reached."""
        return [at for at, weight in enumerate(self.weights) if weight.grad is not None]

    def send_early(self) -> None:
        """Before this rank's last batch. Its backward pass never waits for the link."""
        owed = self._owed if self._sends_early else {}
        unreached = {span: len(self._covered(span)) for span in owed}
        spans_of, ready = defaultdict(list), deque[range]()
        for span in owed:
            for at in self._covered(span):
                spans_of[at].append(span)
        lock = threading.Lock()  # Each device's backward pass has a thread of its own.

        @torch.compiler.disable
        def on_gradient(at: int, weight: Tensor) -> None:
            with lock:
                if weight.grad is not None and not weight.grad.is_sparse:
                    for span in spans_of.pop(at, ()):
                        unreached[span] -= 1
                        if not unreached[span]:
                            ready.append(span)
                while ready and self._ranks.has_room(owed[ready[0]]):
                    span = ready.popleft()
                    self._sent[span] = zlib.crc32(self._send(span, owed[span]))

        with held_interrupts:  # A later training refuses weights on which a hook was left.
            for at in spans_of:
                if (weight := self.weights[at]).requires_grad:
                    hook = functools.partial(on_gradient, at)
                    self._hooks.append(weight.register_post_accumulate_grad_hook(hook))

    def remove_hooks(self) -> None:
        with held_interrupts:
            while self._hooks:
                self._hooks.pop().remove()

    def scatter(self) -> bool:
        """Send the owners what they still lack. False if a piece has changed since it left."""
        self.remove_hooks()
        sent, self._sent = self._sent, {}
        if self.used():
            for span, owner in self._owed.items():
                if span not in sent:
                    self._send(span, owner)
        is_final = all(zlib.crc32(memory_of(self._read(it))) == sent[it] for it in sent)
        self._sends_early &= is_final  # Such a loop would do it in every step.
        return is_final

    def finish(
        self, topic: str, arrived: PieceSums, senders: Collection[int], used: Collection[int]
    ) -> bool:
        """False if a rank left before its part had arrived. Otherwise Stop is now held back."""
        ranks, totals = self._ranks, []
        slices = self._everything(senders) if self._compress else self._slices
        own = slices.get(ranks.rank, [])
        others = set() if self._compress else set(senders) - {ranks.rank}
        is_whole = all(arrived.counts[rank] == len(own) for rank in others)
        for span in own:
            total = self._read(span)
            if (addends := arrived.sums.pop((span, self._kind), None)) is not None:
                total = addends.add_(total)
            totals.append(self._encode(span, total))
        ranks.hold_stop()
        waiting = set(ranks.members).difference(slices) if own else ()
        payload = [] if self._swaps else totals
        sums = ranks.gather(f"the sum of {topic}", is_whole, payload, last=waiting)
        if not all(owner in sums and sums[owner].value for owner in slices):
            ranks.release_stop()
            return False
        payloads = {ranks.rank: totals} if self._swaps else {it: sums[it].payload for it in slices}
        pieces: dict[range, list[bytes]] = {}
        for owner, theirs in payloads.items():
            for span, data in zip(slices[owner], theirs, strict=True):
                pieces.setdefault(span, []).append(data)
        self._write(pieces, used)
        return True

    def _everything(self, ranks: Collection[int]) -> dict[int, list[range]]:
        return {rank: divide(self.count, [rank])[rank] for rank in ranks}

    def _send(self, span: range, owner: int) -> bytes:
        data = self._encode(span, self._read(span))
        self._ranks.send_addend(owner, span, self._kind, data)
        return data

    def _covered(self, span: range) -> range:
        """The weights that the piece has values of."""
        starts = self._starts
        return range(bisect.bisect(starts, span.start) - 1, bisect.bisect(starts, span[-1]))

    def _parts(self, span: range, flat: Tensor) -> Iterator[tuple[Tensor, slice, Tensor]]:
        """Each weight that the piece covers, which of its values, and those in `flat`."""
        starts = self._starts
        for at in self._covered(span):
            start, stop = max(starts[at], span.start), min(starts[at + 1], span.stop)
            within = slice(start - starts[at], stop - starts[at])
            yield self.weights[at], within, flat[start - span.start : stop - span.start]

    def _read(self, span: range) -> Tensor:
        flat = torch.zeros(len(span), dtype=self._dtype, device="cpu")
        for weight, within, part in self._parts(span, flat):
            if weight.grad is not None:
                part.copy_(weight.grad.detach().reshape(-1)[within])
        return flat

    def _encode(self, span: range, values: Tensor) -> bytes:
        if not self._compress:
            return cast(bytes, memory_of(values))
        if self._leftover is None:
            self._leftover = torch.zeros(self.count, dtype=torch.bfloat16, device="cpu")
        leftover = self._leftover[span.start : span.stop]
        packed = four_bits.pack(values.add_(leftover))
        leftover.copy_(values.sub_(four_bits.unpack(packed, len(span))))
        return cast(bytes, memory_of(packed))

    def _decode(self, span: range, data: bytes) -> Tensor:
        if self._compress:
            return four_bits.unpack(values_of(data, "uint8"), len(span))
        return values_of(data, self._kind)

    def _write(self, pieces: dict[range, list[bytes]], used: Collection[int]) -> None:
        """A weight that no batch reached keeps `grad = None`, so the optimizer passes it over."""
        for weight in (self.weights[at] for at in used):
            if weight.grad is None or not weight.grad.is_contiguous():
                weight.grad = weight.new_empty(weight.shape)
        for span, addends in pieces.items():
            flat = functools.reduce(Tensor.add_, (self._decode(span, it) for it in addends))
            if self._compress and not flat.sum().isfinite():  # A GradScaler will skip this step.
                self._leftover = None
            for weight, within, part in self._parts(span, flat):
                if weight.grad is not None:
                    weight.grad.detach().view(-1)[within].copy_(part)
        earlier, self._earlier = self._earlier, []
        for weight, before in zip(self.weights, earlier, strict=True):
            if before is not None:
                weight.grad = before if weight.grad is None else before.add_(weight.grad)
            elif weight.grad is not None and not weight.is_contiguous():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)  # For a fused optimizer.


class RunningStatistics:
    """For one step. Each run of batches moves them from one start, and the moves are chained."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = [it for it in model.modules() if isinstance(it, _BatchNorm)]
        self._layers = [it for it in self._layers if it.running_mean is not None]
        self.buffers = [
            buffer
            for it in self._layers
            for buffer in (it.num_batches_tracked, it.running_mean, it.running_var)
            if buffer is not None
        ]
        self._start = self._read()

    def _read(self) -> list[Tensor]:
        """For each layer its count, means and variances, on the host."""
        if not self.buffers:
            return []
        device = self.buffers[0].device
        flat = torch.cat([it.detach().reshape(-1).float().to(device) for it in self.buffers])
        return list(flat.cpu().split([1 + 2 * it.num_features for it in self._layers]))

    def restart(self) -> list[Tensor]:
        """Returns where they had got to."""
        end = self._read()
        self.chain([])
        return end

    def chain(self, ends: Sequence[list[Tensor]]) -> None:
        """As if the runs that reached these `ends` had followed one another."""
        for at, (layer, start) in enumerate(zip(self._layers, self._start, strict=True)):
            first = count = int(start[0])
            merged = start
            for end in (it[at].cpu() for it in ends):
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
