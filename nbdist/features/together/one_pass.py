"""One pass on one rank, from its first batch to equal weights, on the cell's thread."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.features.together.company import CLOSING, Company
from nbdist.features.together.exchange import Exchange, NotFinite
from nbdist.features.together.feed import Feed
from nbdist.features.together.messages import Account, BreakOff
from nbdist.features.together.progress import ProgressBar
from nbdist.features.together.summary import describe_nan, summarize
from nbdist.features.together.trainee import Trainee
from nbdist.features.together.unmerged import Unmerged
from nbdist.group.held_interrupts import held_interrupts

_EXCHANGE_SHARE = 0.03  # Of a rank's time. On a fast link this sets the pace, not the link.
_MOVES_PER_TURN = 6  # So that a fast rank's rounds never keep a slow one from its batches.


class Pass:
    def __init__(
        self, company: Company, trainee: Trainee, unmerged: Unmerged, began: float
    ) -> None:
        self._company, self._channel, self._dealer = company, company.channel, company.dealer
        self._trainee, self._unmerged, self._began = trainee, unmerged, began
        self._exchange = Exchange(company.rank, list(trainee.trained.values()), trainee.frozen)
        self._frozen_names = {id(weight): name for name, weight in trainee.frozen.items()}
        self._old_nans = trainee.buffers_with_nan()
        self._steps = self._steps_at_last_turn = 0
        self._exchange_seconds = 0.0
        self._not_finite = ""
        self._broke_off = False
        company.start_work(self._exchange)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._unmerged.before_step(optimizer)
        for group in optimizer.param_groups if self._frozen_names else ():
            for weight in group["params"]:
                is_trained = weight.requires_grad or weight.grad is not None
                if is_trained and (name := self._frozen_names.pop(id(weight), "")):
                    self._exchange.thaw(name)
                    del self._trainee.frozen[name]

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._unmerged.after_step(optimizer)
        if optimizer is self._trainee.optimizer:
            self._steps += 1
            self._trainee.count_step()

    def batches(self, feed: Feed, bar: ProgressBar) -> Iterator[Any]:
        try:
            with (
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ):
                yield from self._batches(feed, bar)
        finally:
            bar.close(len(self._dealer.done))

    def _batches(self, feed: Feed, bar: ProgressBar) -> Iterator[Any]:
        company, dealer, schedule = self._company, self._dealer, self._trainee.schedule
        while not (company.is_broken_off or dealer.is_over):
            bar.update(len(dealer.done))
            with company.locked():
                self._channel.raise_if_failed()
                batch = dealer.begin(time.perf_counter())
            if batch is None:
                self._trade(is_last=False, starts=False)
                company.wait(self._awaited_for_work)
                continue
            data = feed.load(batch)
            self._keep_schedule(is_over=False)
            try:
                yield data
            finally:
                schedule.finish_batch()
                with company.locked():
                    company.tell(dealer.finish(time.perf_counter(), schedule.own_steps))
                    # A slow partner has less to tell, so less time is spent on hearing it.
                    share = _EXCHANGE_SHARE * min(dealer.help_for_the_fastest(), 1) ** 0.5
            del data
            self._unmerged.finish_batch()
            if self._steps > self._steps_at_last_turn:  # Or a graph may still hold the weights.
                self._steps_at_last_turn = self._steps
                spare = share * (time.perf_counter() - self._began)
                self._trade(is_last=False, starts=self._exchange_seconds < spare)

    def _keep_schedule(self, is_over: bool) -> None:
        others = (it for rank, it in self._dealer.scheduled.items() if rank != self._company.rank)
        self._trainee.schedule.catch_up(sum(others), is_over)

    def _awaited_for_work(self) -> list[int]:
        dealer, others = self._dealer, self._channel.others
        has_news = dealer.hand or dealer.is_over or self._company.is_broken_off
        return [] if has_news or self._can_trade(starts=False) else others

    def _can_trade(self, starts: bool) -> bool:
        exchange, others = self._exchange, self._channel.others
        sends = exchange.may_send() and (starts or exchange.is_behind(others))
        return bool(others) and not exchange.is_over and (sends or not exchange.missing(others))

    def _trade(self, is_last: bool, starts: bool) -> None:
        """Finish the rounds that are complete, join those that others began, and start one."""
        exchange = self._exchange
        if not self._can_trade(starts):
            return
        device = exchange.fragments[0].device
        if device.type != "cpu":  # Or the kernels of training would be timed too.
            torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(_MOVES_PER_TURN):
            if not self._can_trade(starts):
                break
            others = self._channel.others
            with held_interrupts:
                if not exchange.missing(others):
                    exchange.complete_round(others)
                elif exchange.may_send():
                    self._send_piece(is_last)
                    starts = is_last
        self._exchange_seconds += time.perf_counter() - began

    def _send_piece(self, is_last: bool) -> None:
        try:
            piece = self._exchange.next_piece(self._steps, self._trainee.age, is_last)
        except NotFinite:
            self._not_finite = self._not_finite or self._trainee.weight_not_finite() or "a weight"
            self._exchange.return_to_base()
            self.break_off()
            piece = self._exchange.next_piece(self._steps, self._trainee.age, is_last)
        with self._company.locked():
            self._company.tell([piece])

    def break_off(self) -> None:
        """End the pass for all ranks."""
        with self._company.locked():
            self._broke_off = self._company.is_broken_off = True
            self._company.tell([BreakOff()])

    def close(self) -> str:
        """Exchange what remains, and make the ranks equal. Returns the trouble, if any."""
        company, exchange, trainee = self._company, self._exchange, self._trainee
        self._check_weights()
        while self._has_rounds_left():
            self._trade(is_last=True, starts=True)
            company.wait(self._awaited_for_round)
        if self._channel.others:
            with held_interrupts:
                exchange.return_to_base()
        exchange.free()
        self._keep_schedule(is_over=True)
        self._unmerged.check()
        new_nans = sorted(trainee.buffers_with_nan() - self._old_nans)
        not_finite = self._not_finite or next(iter(new_nans), "")
        seconds, taken = time.perf_counter() - self._began, self._dealer.taken
        account = Account(
            taken, seconds, company.waited, self._broke_off, not_finite, company.gone_before
        )
        # The buffers to keep, such as batch statistics, are those that have seen the most data.
        parts = trainee.tensor_parts() | {"the schedule": trainee.schedule_part()}
        _, accounts, agreed = company.agree(CLOSING, (int(not new_nans), taken), account, parts)
        trainee.earlier.after_last = agreed
        hosts = self._channel.hosts
        gone_before = set.intersection(*(set(it.gone_before) for it in accounts.values()))
        left = set(self._channel.ranks) - accounts.keys() - gone_before
        print(summarize(accounts, self._dealer.count, left, hosts))
        if not (where := describe_nan(accounts, hosts)):
            return ""
        if not_finite:
            trainee.clean_optimizer()
        kept = "All ranks hold the last finite weights"
        if trainee.buffers_with_nan() - self._old_nans:
            kept += ", but no rank's buffers are clean"
        return (
            f"nbdist.together ended the pass: {where}. {kept}. "
            "Lower the learning rate, clip the gradients or check the data, then train on."
        )

    def _check_weights(self) -> None:
        if name := self._trainee.weight_not_finite():
            self._not_finite = self._not_finite or name
            with held_interrupts:
                self._exchange.return_to_base()

    def _has_rounds_left(self) -> bool:
        """After a death, ranks may disagree on the last round, and a piece then never comes."""
        closing, others = self._company.closing(), self._channel.others
        can_go_on = bool(others) and closing.isdisjoint(self._exchange.missing(others))
        return can_go_on and not self._exchange.is_over

    def _awaited_for_round(self) -> list[int]:
        if not self._has_rounds_left() or self._can_trade(starts=True):
            return []
        return self._exchange.missing(self._channel.others)
