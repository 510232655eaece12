"""One shared training or evaluation, as each library's adapter and a loop of one's own use it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from nbdist.features.together.accumulation.dealing import StepDealer
from nbdist.features.together.accumulation.dealt_batches import DealtBatches
from nbdist.features.together.accumulation.equal_state import begin_equal, copy_parts
from nbdist.features.together.accumulation.gradients import GradientSum
from nbdist.features.together.accumulation.lockstep import Lockstep, lockstep
from nbdist.features.together.accumulation.summary import (
    RankTimes,
    Tally,
    slow_link_remedy,
    summarize,
)
from nbdist.features.together.notices import say
from nbdist.features.together.replica import ModelReplica
from nbdist.group.models import training_state
from nbdist.wording import format_duration

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

EVALUATED_AT_ONCE = 16  # Batches.
running: list["SharedTraining"] = []


def is_one_computer(host: "RankHost") -> bool:
    """Whether the running cell is --together, on several ranks."""
    return bool(host.cell and host.cell.together and len(host.cell.ranks) > 1 and host.world)


def is_spread(model: torch.nn.Module) -> bool:
    """Whether each rank holds only some of its layers, so that all must run every batch."""
    return any(vars(module).get("_nbdist_spread") for module in model.modules())


def note_scaler(scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    for training in running:
        training.gradients.scaler = scaler
    return scale(scaler, outputs)


def start_idle_scaler(check: Callable[..., Any], scaler: torch.amp.GradScaler, name: str) -> Any:
    """A scaler starts with its first loss, and a rank may be dealt no batch in the first step."""
    if scaler._scale is None and running and (weights := running[-1].gradients.weights):
        scaler._lazy_init_scale_growth_tracker(weights[0].device)
    return check(scaler, name)


@contextlib.contextmanager
def shared_training(host: "RankHost", setting: str) -> Iterator["SharedTraining"]:
    """`setting` is the library's name for the number of batches in a step."""
    assert host.world
    with lockstep(host.world.channels) as ranks:
        training = SharedTraining(ranks, "compress" in host.switches, setting)
        running.append(training)
        try:
            yield training
        finally:
            running.remove(training)
            training.close()
    if training.summary:
        print(training.summary)


class SharedTraining:
    def __init__(self, ranks: Lockstep, compress: bool, setting: str) -> None:
        self.ranks = ranks
        self.steps, self.summary = 0, ""
        self.gradients = GradientSum(ranks, compress)
        self._compress, self._setting = compress, setting
        self._step_dealer, self._evaluation_dealer = StepDealer(), StepDealer()
        self._step_tally, self._evaluation_tally = Tally(), Tally()
        self._evaluations = 0
        self._has_begun = False
        self._trained: set[torch.Tensor] = set()

    def begin(
        self,
        replica: ModelReplica,
        accumulate: int,
        settings: Mapping[str, Any],
        adopts: bool = False,
    ) -> None:
        """Before the first step. The `settings`, by name, must be equal on all ranks."""
        name = self._setting
        begin_equal(self.ranks, replica, {name: accumulate, **settings}, adopts)
        if accumulate < (count := len(self.ranks.members)):
            say(
                f"A step has fewer batches ({accumulate}) than there are ranks ({count}), so some "
                f"ranks wait. Divide the batch size by {count}, and multiply {name} by {count}."
            )
        self._replica, self._began = replica, time.perf_counter()
        self._first_members, self._has_begun = self.ranks.members, True

    def close(self) -> None:
        """However it ends, so that the next training can tell which rank is ahead."""
        self.gradients.remove_hooks()
        if self._has_begun:
            self._replica.earlier.dealt_steps = self.steps
            self._replica.end_pass()

    def step(self, batches: Sequence[Any], seed: str) -> DealtBatches:
        """Once they are computed, Stop is held back until `ranks.release_stop`."""
        self.ranks.release_stop()
        self.steps += 1
        model, groups = self._replica.model, self._replica.optimizer.param_groups
        optimized = (weight for group in groups for weight in group["params"])
        weights = [
            it for it in dict.fromkeys((*model.parameters(), *optimized)) if it.requires_grad
        ]
        self._trained.update(weights)
        self.gradients.begin(weights)
        if self.steps == 3:
            self._say_if_link_is_slow(len(batches))
        return DealtBatches(
            self.ranks,
            self._step_dealer,
            self._step_tally,
            weights[0].device,
            batches,
            f"step {self.steps}",
            seed,
            model,
            self.gradients,
            checks_buffers=self.steps.bit_count() == 1,  # At once, and then ever more seldom.
        )

    def evaluation(self, batches: Sequence[Any], device: torch.device) -> DealtBatches:
        self._evaluations += 1
        dealer, tally = self._evaluation_dealer, self._evaluation_tally
        seed = f"{torch.initial_seed()} {self._evaluations}"
        return DealtBatches(self.ranks, dealer, tally, device, batches, "an evaluation", seed)

    def finish(self) -> None:
        """Cards round an optimizer's step differently, so all take the leader's weights."""
        self.ranks.release_stop()
        if not self.steps:
            return
        rank, tallies = self.ranks.rank, (self._step_tally, self._evaluation_tally)
        own = RankTimes(
            time.perf_counter() - self._began,
            sum(it.exchanging for it in tallies),
            sum(it.saved(rank) for it in tallies),
            f"{self.ranks.channel.hosts[rank]} {self.gradients.weights[0].device}",
        )
        timings = self.ranks.values("the end of its loop", own)
        trained = {name: it for name, it in self._replica.weights.items() if it in self._trained}
        parts = training_state.tensor_parts(trained | self._replica.buffers())
        self._replica.earlier.after_last = copy_parts(self.ranks, parts)
        if not self._step_tally.batches:
            return
        transfer = self._step_dealer.transfer
        line = summarize(self.steps, tallies[0], timings, transfer, self._setting, self._compress)
        if left := set(self._first_members).difference(timings):
            line += f" Went on without {self.ranks.name(*left)}, which left."
        self.summary = line

    def _say_if_link_is_slow(self, batches: int) -> None:
        dealer = self._step_dealer
        fastest = min(self.ranks.members, key=lambda rank: dealer.pace(rank) or float("inf"))
        if dealer.transfer > max(batches * dealer.pace(fastest), 0.5):
            say(
                f"Sending a step's gradients takes {format_duration(dealer.transfer)}, so "
                f"`--ranks {fastest}` would be faster. "
                + slow_link_remedy(self._setting, self._compress)
            )
