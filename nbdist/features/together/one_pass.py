"""One pass on one rank, from the first comparison to equal weights, on the cell's thread."""

import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbdist.errors import NbdistError
from nbdist.features.together import checks
from nbdist.features.together.company import CLOSING, OPENING, Company
from nbdist.features.together.exchange import Exchange, NotFinite
from nbdist.features.together.feed import Feed
from nbdist.features.together.messages import Account, BreakOff
from nbdist.features.together.summary import describe_nan, summarize
from nbdist.features.together.trainee import Part, Trainee
from nbdist.group.held_interrupts import held_interrupts
from nbdist.ranks import name_with_hosts

_EXCHANGE_SHARE = 0.03  # Of a rank's time. On a fast link this sets the pace, not the link.
_MOVES_PER_TURN = 6  # So that a fast rank's rounds never keep a slow one from its batches.


def open_pass(company: Company, loader: DataLoader[Any], order: list[Any], it: Trainee) -> None:
    """Afterwards all ranks have the same weights, and the same `order` of batches."""
    hosts = company.channel.hosts
    checks.compare(company.greet(checks.introduce(loader, len(order), it)), hosts)

    def set_order(theirs: list[Any]) -> None:
        order[:] = theirs

    def parts() -> dict[str, Part]:
        shuffled = Part(zlib.crc32(repr(order).encode()), lambda: order, set_order)
        return it.tensor_parts() | {"the order": shuffled, "the history": it.history_part()}

    passes, broken = it.passes, it.weight_not_finite()
    claim = (not broken, passes, bool(it.optimizer.state))
    source, accounts = company.agree(
        OPENING, tuple(map(int, claim)), Account(not_finite=broken), parts
    )
    if accounts[source].not_finite:
        raise NbdistError(
            f"nbdist.together took no step: {describe_nan(accounts, hosts)}. "
            "Load a checkpoint, or build the model again."
        )
    if broken:
        it.clean_optimizer()
    if broken or it.passes != passes:
        print(f"Took the trained model from {name_with_hosts([source], hosts)}.")
    it.begin_pass()


class Pass:
    def __init__(self, company: Company, trainee: Trainee, began: float) -> None:
        self._company, self._channel, self._dealer = company, company.channel, company.dealer
        self._trainee, self._began = trainee, began
        self._exchange = Exchange(company.rank, list(trainee.trained.values()))
        self._old_nans = trainee.buffers_with_nan()
        self._steps = self._steps_at_last_turn = 0
        self._exchange_seconds = 0.0
        self._not_finite = ""
        self._broke_off = False
        company.start_work(self._exchange)

    def count_step(self, *_: object) -> None:
        self._steps += 1
        self._trainee.count_step()

    def batches(self, feed: Feed) -> Iterator[Any]:
        company, dealer = self._company, self._dealer
        while not (company.is_broken_off or dealer.is_over):
            with company.locked():
                self._channel.raise_if_failed()
                batch = dealer.begin(time.perf_counter())
            if batch is None:
                self._trade(is_last=False, starts=False)
                company.wait(self._awaited_for_work)
                continue
            data = feed.load(batch)
            self._keep_schedule()
            try:
                yield data
            finally:
                with company.locked():
                    steps = self._trainee.own_scheduler_steps()
                    company.tell(dealer.finish(time.perf_counter(), steps))
                    # A slow partner has less to tell, so less time is spent on hearing it.
                    share = _EXCHANGE_SHARE * min(dealer.help_for_the_fastest(), 1) ** 0.5
            del data
            if self._steps > self._steps_at_last_turn:  # Or a graph may still hold the weights.
                self._steps_at_last_turn = self._steps
                spare = share * (time.perf_counter() - self._began)
                self._trade(is_last=False, starts=self._exchange_seconds < spare)

    def _keep_schedule(self) -> None:
        others = (it for rank, it in self._dealer.scheduled.items() if rank != self._company.rank)
        self._trainee.step_scheduler_for_others(sum(others))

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
        exchange.fragments.clear()
        self._keep_schedule()
        new_nans = sorted(trainee.buffers_with_nan() - self._old_nans)
        not_finite = self._not_finite or next(iter(new_nans), "")
        seconds, taken = time.perf_counter() - self._began, self._dealer.taken
        account = Account(
            taken, seconds, company.waited, self._broke_off, not_finite, company.gone_before
        )
        # The buffers to keep, such as batch statistics, are those that have seen the most data.
        _, accounts = company.agree(
            CLOSING,
            (int(not new_nans), taken),
            account,
            lambda: trainee.tensor_parts() | {"the schedule": trainee.schedule_part()},
        )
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
