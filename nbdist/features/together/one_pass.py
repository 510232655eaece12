"""One pass on one rank, from its first batch to equal weights, on the cell's thread."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.features.together.batch_loader import BatchLoader
from nbdist.features.together.merging import NotFinite, WeightMerger
from nbdist.features.together.messages import BreakOff, PassStats
from nbdist.features.together.peers import CLOSING, Peers
from nbdist.features.together.progress import ProgressBar
from nbdist.features.together.replica import ModelReplica
from nbdist.features.together.stream import StreamLoader
from nbdist.features.together.summary import describe_nan, summarize
from nbdist.features.together.unmerged import UnmergedWatch
from nbdist.group.held_interrupts import held_interrupts

_EXCHANGE_SHARE = 0.03  # Of a rank's time. On a fast link this sets the pace, not the link.
_MOVES_PER_TURN = 6  # So that a fast rank's rounds never keep a slow one from its batches.


class Pass:
    def __init__(
        self, peers: Peers, replica: ModelReplica, unmerged: UnmergedWatch, began: float
    ) -> None:
        self._peers, self._channel, self._dealer = peers, peers.channel, peers.dealer
        self._replica, self._unmerged, self._began = replica, unmerged, began
        self._merger = WeightMerger(peers.rank, list(replica.trained.values()), replica.frozen)
        self._frozen_names = {id(weight): name for name, weight in replica.frozen.items()}
        self._old_nans = replica.untrained_with_nan()
        self._steps = self._steps_at_last_turn = 0
        self._counted: torch.optim.Optimizer | None = None
        self._exchange_seconds = 0.0
        self._not_finite = ""
        self._broke_off = False
        peers.start_work(self._merger)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._unmerged.before_step(optimizer)
        for group in optimizer.param_groups if self._frozen_names else ():
            for weight in group["params"]:
                is_trained = weight.requires_grad or weight.grad is not None
                if is_trained and (name := self._frozen_names.pop(id(weight), "")):
                    self._merger.thaw(name)
                    del self._replica.frozen[name]

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._unmerged.after_step(optimizer)
        # A wrapper, such as SAM, shares its groups with an inner optimizer. Either may be stepped.
        if self._counted is None and optimizer.param_groups is self._replica.optimizer.param_groups:
            self._counted = optimizer
        if optimizer is self._counted:
            self._steps += 1
            self._replica.count_step()

    def batches(self, batch_loader: BatchLoader | StreamLoader, bar: ProgressBar) -> Iterator[Any]:
        try:
            with (
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ):
                yield from self._batches(batch_loader, bar)
        finally:
            bar.close(len(self._dealer.done))

    def _batches(self, batch_loader: BatchLoader | StreamLoader, bar: ProgressBar) -> Iterator[Any]:
        peers, dealer, schedule = self._peers, self._dealer, self._replica.schedule
        while not (peers.is_broken_off or dealer.is_over):
            bar.update(len(dealer.done))
            with peers.locked():
                self._channel.raise_if_failed()
                batch = dealer.begin(time.perf_counter())
            if batch is None:
                if isinstance(batch_loader, StreamLoader):
                    batch_loader.read_ahead()
                self._exchange(is_last=False, starts=False)
                peers.wait(self._awaited_for_work)
                continue
            data = batch_loader.load(batch)
            self._keep_schedule(is_over=False)
            try:
                yield data
            finally:
                schedule.finish_batch()
                with peers.locked():
                    peers.tell(dealer.finish(time.perf_counter(), schedule.own_steps))
                    # A slow partner has less to tell, so less time is spent on hearing it.
                    share = _EXCHANGE_SHARE * min(dealer.help_for_the_fastest(), 1) ** 0.5
            del data
            self._unmerged.finish_batch()
            if self._steps > self._steps_at_last_turn:  # Or a graph may still hold the weights.
                self._steps_at_last_turn = self._steps
                spare = share * (time.perf_counter() - self._began)
                self._exchange(is_last=False, starts=self._exchange_seconds < spare)

    def _keep_schedule(self, is_over: bool) -> None:
        others = (it for rank, it in self._dealer.scheduled.items() if rank != self._peers.rank)
        self._replica.schedule.catch_up(sum(others), is_over)

    def _awaited_for_work(self) -> list[int]:
        dealer, others = self._dealer, self._channel.others
        has_news = dealer.hand or dealer.is_over or self._peers.is_broken_off
        return [] if has_news or self._can_exchange(starts=False) else others

    def _can_exchange(self, starts: bool) -> bool:
        merger, others = self._merger, self._channel.others
        sends = merger.may_send() and (starts or merger.is_behind(others))
        return bool(others) and not merger.is_over and (sends or not merger.missing(others))

    def _exchange(self, is_last: bool, starts: bool) -> None:
        """Finish the rounds that are complete, join those that others began, and start one."""
        merger = self._merger
        if not self._can_exchange(starts):
            return
        device = merger.fragments[0].device
        if device.type != "cpu":  # Or the kernels of training would be timed too.
            torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(_MOVES_PER_TURN):
            if not self._can_exchange(starts):
                break
            others = self._channel.others
            with held_interrupts:
                if not merger.missing(others):
                    merger.complete_round(others)
                elif merger.may_send():
                    self._send_delta(is_last)
                    starts = is_last
        self._exchange_seconds += time.perf_counter() - began

    def _send_delta(self, is_last: bool) -> None:
        try:
            delta = self._merger.next_delta(self._steps, self._replica.age, is_last)
        except NotFinite:
            self._not_finite = self._not_finite or self._replica.weight_not_finite() or "a weight"
            self._merger.return_to_base()
            self.break_off()
            delta = self._merger.next_delta(self._steps, self._replica.age, is_last)
        with self._peers.locked():
            self._peers.tell([delta])

    def break_off(self) -> None:
        """End the pass for all ranks."""
        with self._peers.locked():
            self._broke_off = self._peers.is_broken_off = True
            self._peers.tell([BreakOff()])

    def close(self) -> str:
        """Exchange what remains, and make the ranks equal. Returns the trouble, if any."""
        peers, merger, replica = self._peers, self._merger, self._replica
        self._check_weights()
        while self._has_rounds_left():
            self._exchange(is_last=True, starts=True)
            peers.wait(self._awaited_for_round)
        if self._channel.others:
            with held_interrupts:
                merger.return_to_base()
        merger.free()
        self._keep_schedule(is_over=True)
        self._unmerged.check()
        new_nans = sorted(replica.untrained_with_nan() - self._old_nans)
        not_finite = self._not_finite or next(iter(new_nans), "")
        seconds, taken = time.perf_counter() - self._began, self._dealer.taken
        stats = PassStats(
            taken, seconds, peers.waited, self._broke_off, not_finite, peers.gone_before
        )
        # The batch statistics and frozen averages to keep are the clean ones that saw most data.
        claim = int(not new_nans), int(not not_finite), taken
        parts = replica.tensor_parts() | {"the schedule": replica.schedule_part()}
        _, all_stats, agreed = peers.agree(CLOSING, claim, stats, parts)
        replica.earlier.after_last = agreed
        hosts = self._channel.hosts
        gone_before = set.intersection(*(set(it.gone_before) for it in all_stats.values()))
        left = set(self._channel.ranks) - all_stats.keys() - gone_before
        print(summarize(all_stats, self._dealer.length, left, hosts))
        if not (where := describe_nan(all_stats, hosts)):
            return ""
        if not_finite:
            replica.clean_optimizer()
        kept = "All ranks hold the last finite weights"
        if replica.untrained_with_nan() - self._old_nans:
            kept += ", but no rank's buffers and frozen weights are all clean"
        return (
            f"nbdist.together ended the pass: {where}. {kept}. "
            "Lower the learning rate, clip the gradients or check the data, then train on."
        )

    def _check_weights(self) -> None:
        if name := self._replica.weight_not_finite():
            self._not_finite = self._not_finite or name
            with held_interrupts:
                self._merger.return_to_base()

    def _has_rounds_left(self) -> bool:
        """After a death, ranks may disagree on the last round, and a delta then never comes."""
        closing, others = self._peers.closing(), self._channel.others
        can_go_on = bool(others) and closing.isdisjoint(self._merger.missing(others))
        return can_go_on and not self._merger.is_over

    def _awaited_for_round(self) -> list[int]:
        if not self._has_rounds_left() or self._can_exchange(starts=True):
            return []
        return self._merger.missing(self._channel.others)
