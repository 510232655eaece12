"""`nbdist.together(..., accumulate=K)`."""

import contextlib
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from nbdist.errors import CollectiveError, NbdistError
from nbdist.features.together.accumulation.dealt_batches import DealtBatches
from nbdist.features.together.accumulation.random_state import equal_random_state
from nbdist.features.together.accumulation.training import SharedTraining, shared_training
from nbdist.features.together.replica import ModelReplica

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

_ACCUMULATION = "accumulate"
_is_in_batch = False  # From yielding a dealt batch, until the loop asks for the next.


def advise(result: Any) -> None:
    """After each cell, since an error in the loop's body never reaches `Step`."""
    global _is_in_batch
    if _is_in_batch and result and isinstance(result.error_in_exec, torch.OutOfMemoryError):
        print(
            "A batch did not fit this card. To have another rank redo such batches, put the body "
            "of `for batch in step:` under `with step.attempt():`."
        )
    _is_in_batch = False


class Step:
    """The batches of one optimizer step. Iterating yields this rank's, and `len` counts all."""

    def __init__(self, batches: list[Any], deal: Callable[[], DealtBatches] | None = None) -> None:
        self._batches, self._deal = batches, deal
        self._dealt: DealtBatches | None = None
        self._added: dict[int, Any] = {}  # By batch.
        self._index = 0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        global _is_in_batch
        if self._dealt:
            raise NbdistError("A step's batches can be walked only once.")
        if self._deal:  # Only now, since the loop may first clear the gradients or thaw a weight.
            self._dealt = self._deal()
            self._added = self._dealt.results
        for index in self._dealt or range(len(self._batches)):
            self._index = index
            _is_in_batch = bool(self._dealt)
            yield self._batches[index]
            _is_in_batch = False

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """Around all the work on a batch. If it does not fit this card, another rank redoes it."""
        return self._dealt.attempt(self._index) if self._dealt else contextlib.nullcontext()

    def add(self, value: float | torch.Tensor) -> None:
        """Count a number of the current batch, such as its loss, towards `total`."""
        number = value.detach() if isinstance(value, torch.Tensor) else value
        self._added[self._index] = self._added.get(self._index, 0) + number

    @property
    def total(self) -> float:
        """Of what was added for all ranks' batches, once those have run out."""
        return sum(float(it) for _, it in sorted(self._added.items()) if it is not None)


class Steps:
    """One pass over a loader. `share` turns its batches into dealt steps."""

    def __init__(
        self, loader: Any, accumulate: int, share: Callable[[], Iterator[Step]] | None = None
    ) -> None:
        self._loader, self._accumulate, self._share = loader, accumulate, share

    def __len__(self) -> int:
        return -(-len(self._loader) // self._accumulate)

    def __iter__(self) -> Iterator[Step]:
        return self._share() if self._share else map(Step, _chunks(self._loader, self._accumulate))


def _chunks(loader: Iterable[Any], size: int) -> Iterator[list[Any]]:
    batches = iter(loader)
    return iter(lambda: list(islice(batches, size)), [])


def shared_steps(
    host: "RankHost", loader: Any, replica: ModelReplica, accumulate: int
) -> Generator[Step, None, None]:
    settings = {}
    with contextlib.suppress(TypeError):  # A stream has no length.
        settings["the number of batches"] = len(loader)
    holders: tuple[Any, Any] = loader, getattr(loader, "sampler", None)
    generators = [it.generator for it in holders if getattr(it, "generator", None)]
    is_left = False
    try:
        with (
            shared_training(host, _ACCUMULATION) as training,
            equal_random_state(training.ranks, host.device, generators),
        ):
            training.begin(replica, accumulate, settings, adopts=True)
            try:
                yield from _steps(training, _chunks(loader, accumulate), replica)
            except GeneratorExit:  # `break`, an error or Stop, in the user's loop.
                is_left = True
                if training.ranks.channel.run.ended:
                    raise
            training.finish()
    except CollectiveError:
        if not is_left:  # Otherwise Python would ignore it, and the other ranks raise their own.
            raise


def _steps(
    training: SharedTraining, chunks: Iterator[list[Any]], replica: ModelReplica
) -> Iterator[Step]:
    # The random state alone would repeat in each pass, if the loader does not draw from it.
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes()), replica.earlier.count
    optimizer = replica.optimizer
    dealt: DealtBatches | None = None

    def deal(batches: list[Any], number: int) -> DealtBatches:
        nonlocal dealt
        dealt = training.step(batches, f"{seed} {number}")
        return dealt

    def check_finished(*_: object) -> None:
        if dealt and not dealt.is_finished:
            raise NbdistError(
                "The gradients are summed when a step's batches run out, so let `for batch in "
                "step:` run to its end, and call the optimizer after it."
            )

    with (
        optimizer.register_step_pre_hook(check_finished),
        optimizer.register_step_post_hook(lambda *_: training.ranks.release_stop()),
    ):
        for number, batches in enumerate(chunks):
            yield Step(batches, partial(deal, batches, number))
            training.ranks.release_stop()
            check_finished()
