"""Naming training that every rank would otherwise repeat in silence."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.features.together.accumulation.training import is_one_computer, is_spread, running
from nbdist.features.together.notices import say
from nbdist.features.together.unmerged import variables_of

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost


def install(host: "RankHost", is_merging: Callable[[], bool]) -> None:
    judged: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # In this cell.

    def before_step(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in judged:
            return
        judged.add(optimizer)
        if not (running or (is_one_computer(host) and not is_merging())):
            return
        weights = {it for group in optimizer.param_groups for it in group["params"]}
        for training in running:
            weights.difference_update(training.gradients.weights)
        for value in variables_of(sys._getframe()).values():
            if issubclass(type(value), torch.nn.Module) and is_spread(value):
                weights.difference_update(value.parameters())
        if not any(it.requires_grad for it in weights):
            return
        kind = type(optimizer).__name__
        say(
            f"The gradients of the loop's other {kind} are not summed, so each rank trains its "
            "weights on its own batches. Pass a torch.nn.ModuleList of all that the loop trains."
            if running
            else f"Every rank repeats all the training of this {kind}: --together deals only the "
            "batches of Trainer and Lightning. For a loop of your own, use "
            "`nbdist.together(loader, model, optimizer, accumulate=K)`."
        )

    register_optimizer_step_pre_hook(before_step)
    host.shell.events.register("post_execute", judged.clear)
