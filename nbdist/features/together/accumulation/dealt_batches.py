"""Some batches, dealt in rounds until each has been computed on one rank."""

import contextlib
import io
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    """A rank's round. The payload beside it has the batches' results, and BatchNorm's moves."""

    figures: list[BatchFigures]
    done: list[int]
    work: RoundWork
    too_large: int | None  # The batch that ran out of memory.
    problem: str
    device: str
    trained: int = 0  # Values.
    used: list[int] = field(default_factory=list)
    scale: float = 1  # Of its losses.
    is_final: bool = True  # Whether the gradients that it sent were.


class _Hand(NamedTuple):
    """Batches that one rank has computed in one round."""

    indices: list[int]
    rank: int
    statistics: dict[int, list[torch.Tensor]]  # By the last of each run of consecutive batches.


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
    _done: list[_Hand] = field(default_factory=list)
    _failed: set[tuple[int, int]] = field(default_factory=set)  # A rank, and a batch too large.

    def compute(self, work: Callable[[int], Any]) -> list[Any]:
        """`work` for each index."""
        with contextlib.closing(iter(self)) as indices:
            for index in indices:
                with self.attempt(index):
                    self.results[index] = work(index)
        return [self.results.pop(index) for index in range(len(self.batches))]

    @contextlib.contextmanager
    def attempt(self, index: int) -> Iterator[None]:
        """A batch that runs out of memory in here is done again on another rank."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._too_large = index

    def __iter__(self) -> Generator[int, None, None]:
        self._figures = self._timed(lambda: [figures_of(batch) for batch in self.batches])
        self._statistics = RunningStatistics(self.model or torch.nn.Module())
        try:
            while not self.is_finished:
                yield from self._round()
            ends = {index: it for hand in self._done for index, it in hand.statistics.items()}
            self._statistics.chain([ends[index] for index in sorted(ends)])
        finally:
            if self.gradients and not self.is_finished:
                self.gradients.discard()

    def _left(self) -> dict[int, int]:
        """The size of each batch that is still to do. A rank's gradients leave with it."""
        if self.gradients:
            self._done = [it for it in self._done if it.rank in self.ranks.members]
        done = {index for hand in self._done for index in hand.indices}
        return {index: it.size for index, it in enumerate(self._figures) if index not in done}

    def _round(self) -> Iterator[int]:
        ranks, dealer, sizes = self.ranks, self.dealer, self._left()
        self._check_room(sizes, self._failed)
        if not self.gradients and dealer.is_quicker_alone(ranks.members):
            yield from self._each(list(sizes))
            if self._too_large is not None:
                self._check_room(sizes, {(rank, self._too_large) for rank in ranks.members})
            self.is_finished = True
            return
        hands = dealer.deal(sizes, ranks.members, self._failed)
        if self.gradients:  # They stay where they are until a round that should be the last.
            is_last = sum(map(len, hands.values())) == len(sizes)
            self.gradients.assign(dealer.owners(hands) if is_last else [])
        buffers, began = self._other_buffers(), time.perf_counter()
        yield from self._each(hands[ranks.rank])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(
                *[self.device] * (self.device.type == "cuda")
            )
        seconds = time.perf_counter() - began
        self._timed(self._exchange, hands[ranks.rank], seconds, self._problem(buffers))

    def _each(self, indices: Sequence[int]) -> Iterator[int]:
        self._too_large, self._ends = None, {}
        for index in indices:
            self.results.pop(index, None)  # Of an earlier attempt.
            if self.gradients and index == indices[-1]:
                self.gradients.send_early()
            # By its number, so that dropout does not depend on who takes it.
            with seeded(f"{self.seed} {index}", self.device):
                yield index
            if self._too_large is not None or index + 1 not in indices:
                self._ends[index] = self._statistics.restart()
            if self._too_large is not None:
                return

    def _exchange(self, done: list[int], seconds: float, problem: str) -> None:
        ranks, gradients = self.ranks, self.gradients
        if self._too_large is not None or problem:  # Half a backward pass cannot be undone.
            done = []
            if gradients:
                gradients.discard()
        payload = _dump([{it: self.results.get(it) for it in done}, self._ends])
        size = gradients.nbytes if gradients else len(payload)
        work = RoundWork(len(done), seconds, size, ranks.seconds_per_byte)
        own = _Report(self._figures, done, work, self._too_large, problem, str(self.device))
        if gradients:
            own.trained, own.used = gradients.count, gradients.used()
            own.scale = gradients.scaler.get_scale() if gradients.scaler else 1
            own.is_final = gradients.scatter()
        received = ranks.gather(self.topic, own, [payload])
        arrived, reports = ranks.take_sums(), {rank: it.value for rank, it in received.items()}
        self._check(reports)
        for rank, (report, (theirs,)) in received.items():
            self._note(rank, report, theirs)
        self.dealer.learn({rank: it.work for rank, it in reports.items()})
        self.tally.count({rank: it.work for rank, it in reports.items()})
        if self._left() or not all(it.is_final for it in reports.values()):
            return
        senders = [rank for rank, it in reports.items() if it.used]
        used = {at for it in reports.values() for at in it.used}
        self.is_finished = not gradients or gradients.finish(self.topic, arrived, senders, used)

    def _note(self, rank: int, report: _Report, payload: bytes) -> None:
        if report.too_large is not None:
            self._failed.add((rank, report.too_large))
            self.dealer.did_not_fit(rank, self._figures[report.too_large].size)
            if self.gradients:
                self._done = [it for it in self._done if it.rank != rank]
        elif report.done:
            results, statistics = _load(payload, report.device, self.device)
            self.results |= results
            self._done.append(_Hand(report.done, rank, statistics))

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        self.tally.exchanging += time.perf_counter() - began
        return result

    def _other_buffers(self) -> dict[str, int]:
        if not (self.model and self.checks_buffers):
            return {}
        buffers, chained = training_state.buffers(self.model), set(self._statistics.buffers)
        return training_state.checksums({n: it for n, it in buffers.items() if it not in chained})

    def _problem(self, buffers: dict[str, int]) -> str:
        if changed := sorted(self._other_buffers().items() - buffers.items()):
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
            if one.trained != other.trained:
                raise CollectiveMismatch(
                    f"{self.ranks.name(first)} and {self.ranks.name(rank)} train other weights, so "
                    f"{self.topic} was not taken.\nFreeze and unfreeze the same ones on every rank."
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
