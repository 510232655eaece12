"""Some batches, dealt in rounds until each has been computed on one rank."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist.errors import CollectiveMismatch, NbdistError
from nbdist.features.together.accumulation.batches import BatchFigures, figures_of
from nbdist.features.together.accumulation.dealing import RoundWork, StepDealer
from nbdist.features.together.accumulation.gradients import GradientSum, RunningStatistics
from nbdist.features.together.accumulation.lockstep import Lockstep
from nbdist.features.together.accumulation.summary import Tally
from nbdist.features.together.randomness import seeded
from nbdist.group.models import training_state


@dataclass
class _Report:
    """A rank's round. The payload beside it has the gradients, or an evaluation's results."""

    figures: list[BatchFigures]
    done: list[int]
    work: RoundWork = field(default_factory=lambda: RoundWork(0, 0, 0, 0))
    too_large: int | None = None  # The batch that ran out of memory.
    problem: str = ""
    used: list[int] = field(default_factory=list)
    scale: float = 1  # Of its losses.
    device: str = ""
    results: bytes = b""


@dataclass
class DealtBatches:
    """Iterating yields the indices of this rank's. Afterwards all ranks have all `results`."""

    ranks: Lockstep
    dealer: StepDealer
    tally: Tally
    device: torch.device
    batches: Sequence[Any]
    topic: str  # As in "step 7".
    seed: str
    model: torch.nn.Module | None = None  # With `gradients`, when they train it.
    gradients: GradientSum | None = None
    checks_buffers: bool = False
    results: dict[int, Any] = field(default_factory=dict)
    is_finished: bool = False
    _too_large: int | None = None

    def compute(self, work: Callable[[int], Any]) -> list[Any]:
        """`work` for each index. One that runs out of memory is done again on another rank."""
        indices = iter(self)
        try:
            for index in indices:
                try:
                    self.results[index] = work(index)
                except torch.OutOfMemoryError:
                    self._too_large = index
        finally:
            indices.close()
        return [self.results.pop(index) for index in range(len(self.batches))]

    def __iter__(self) -> Any:
        try:
            yield from self._rounds()
            if self.gradients:
                self._timed(self.gradients.finish)
            self.is_finished = True
        finally:
            if self.gradients and not self.is_finished:
                self.gradients.discard()

    def _rounds(self) -> Iterator[int]:
        ranks, dealer = self.ranks, self.dealer
        figures = self._timed(lambda: [figures_of(batch) for batch in self.batches])
        sizes = {index: it.size for index, it in enumerate(figures)}  # Of those still to do.
        failed: set[tuple[int, int]] = set()
        while sizes:
            ranks.release_stop()
            self._check_room(sizes, failed)
            if not self.gradients and dealer.is_quicker_alone(ranks.members):
                yield from self._each(list(sizes))
                if self._too_large is not None:
                    self._check_room(sizes, {(rank, self._too_large) for rank in ranks.members})
                return
            hands = dealer.deal(sizes, ranks.members, failed)
            statistics = RunningStatistics(self.model or torch.nn.Module())
            buffers, began = self._other_buffers(statistics), time.perf_counter()
            yield from self._each(hands[ranks.rank])
            if self.device.type != "cpu":
                torch.get_device_module(self.device).synchronize(
                    *[self.device] * (self.device.type == "cuda")
                )
            seconds = time.perf_counter() - began
            report = _Report(figures, hands[ranks.rank], problem=self._problem(buffers, statistics))
            last = dealer.can_wait(ranks.rank, hands)
            reports = self._timed(self._exchange, report, seconds, statistics, last)
            for rank, theirs in reports.items():
                if theirs.too_large is not None:
                    failed.add((rank, theirs.too_large))
                    dealer.did_not_fit(rank, figures[theirs.too_large].size)
                for index in theirs.done:
                    del sizes[index]

    def _each(self, indices: Sequence[int]) -> Iterator[int]:
        self._too_large = None
        for index in indices:
            # By its number, so that dropout does not depend on who takes it.
            with seeded(f"{self.seed} {index}", self.device):
                yield index
            if self._too_large is not None:
                return

    def _exchange(
        self, own: _Report, seconds: float, statistics: RunningStatistics, last: list[int]
    ) -> dict[int, _Report]:
        ranks, gradients = self.ranks, self.gradients
        if self._too_large is not None or own.problem:  # Half a backward pass cannot be undone.
            own.done, own.too_large = [], self._too_large
            if gradients:
                gradients.discard()
        results = {index: self.results.get(index) for index in own.done}
        own.device, payload = str(self.device), _dump([results, statistics.read()])
        if gradients:
            own.results = payload
            own.used, payload = gradients.take()
            own.scale = gradients.scaler.get_scale() if gradients.scaler else 1
            ranks.hold_stop()
        own.work = RoundWork(len(own.done), seconds, len(payload), ranks.seconds_per_byte)
        meanwhile = gradients.keep_leftover if gradients else lambda: None
        received = ranks.gather(self.topic, own, payload, last, meanwhile)
        reports = {rank: it.value for rank, it in received.items()}
        self._check(reports)
        ends = []
        for report, payload in sorted(received.values(), key=lambda it: it.value.done):
            if report.done:
                results, end = _load(report.results or payload, report.device, self.device)
                self.results |= results
                ends.append([it.cpu() for it in end])
                if gradients:
                    gradients.add(report.used, payload)
        statistics.chain(ends)
        work = {rank: it.work for rank, it in reports.items()}
        self.dealer.learn(work)
        self.tally.count(work)
        return reports

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        self.tally.exchanging += time.perf_counter() - began
        return result

    def _other_buffers(self, statistics: RunningStatistics) -> dict[str, int]:
        if not (self.model and self.checks_buffers):
            return {}
        buffers, chained = training_state.buffers(self.model), set(statistics.buffers)
        return training_state.checksums({n: it for n, it in buffers.items() if it not in chained})

    def _problem(self, buffers: dict[str, int], statistics: RunningStatistics) -> str:
        if changed := sorted(self._other_buffers(statistics).items() - buffers.items()):
            return (
                f"each batch changes the buffer `{changed[0][0]}`, which the next one reads. Train "
                "on one rank, or use `nbdist.together` without accumulate, which merges weights"
            )
        weights = self.gradients.weights if self.gradients else ()
        if any(it.grad is not None and it.grad.is_sparse for it in weights):
            return "its gradients are sparse. Make the embedding with sparse=False"
        return ""

    def _check(self, reports: dict[int, _Report]) -> None:
        (first, one), *others = reports.items()
        for rank, other in others:
            pairs = zip(one.figures, other.figures, strict=False)
            if len(one.figures) != len(other.figures) or not all(a.matches(b) for a, b in pairs):
                raise CollectiveMismatch(
                    f"The ranks' data differ: {self.ranks.name(first)} and {self.ranks.name(rank)} "
                    f"have other batches for {self.topic}, which was not taken.\nLoad the same "
                    "data on every rank, seed what is random, sort what comes from a set or a "
                    "folder's listing, and draw no random numbers on one rank alone."
                )
        scales = {it.scale: rank for rank, it in reports.items() if it.used}
        if len(scales) > 1:
            each = ", and ".join(f"{self.ranks.name(r)} by {it:g}" for it, r in scales.items())
            raise CollectiveMismatch(
                f"The ranks scale their losses differently ({each}), so {self.topic} was not "
                "taken.\nMake the GradScaler anew on every rank. A rank without a CUDA card may "
                "have none: then leave that rank out, or train without fp16."
            )
        if problem := next((it.problem for it in reports.values() if it.problem), ""):
            raise NbdistError(f"This model's batches cannot be dealt, because {problem}.")

    def _check_room(self, sizes: dict[int, int], failed: set[tuple[int, int]]) -> None:
        if any(all((rank, it) in failed for rank in self.ranks.members) for it in sizes):
            raise torch.OutOfMemoryError(
                f"A batch of {self.topic} ran out of memory on every rank. Use smaller batches and "
                "more accumulation, shorter sequences, or gradient checkpointing."
            )


def _dump(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _load(data: bytes, theirs: str, ours: torch.device) -> Any:
    """What was on the sender's device comes onto this rank's."""

    def place(storage: Any, location: str) -> Any:
        if ours.type == "cpu" or location.partition(":")[0] != theirs.partition(":")[0]:
            return storage
        return torch.serialization.default_restore_location(storage, str(ours))

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)
