"""The start of a pass: comparing the ranks, and choosing whose state all begin with."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from nbdist.errors import CollectiveError, NbdistError
from nbdist.features.together import checks
from nbdist.features.together.company import OPENING, Company
from nbdist.features.together.messages import Account, Hello
from nbdist.features.together.notices import say
from nbdist.features.together.summary import describe_nan
from nbdist.features.together.trainee import Trainee, changed_since
from nbdist.group.models.training_state import StatePart
from nbdist.group.rules.phrases import INTACT
from nbdist.ranks import name_with_hosts


def open_pass(company: Company, loader: DataLoader[Any], order: list[Any], it: Trainee) -> None:
    """Afterwards all ranks have the same weights, and the same `order` of batches."""
    hosts, tensors = company.channel.hosts, it.tensor_parts()
    hellos = _greet(company, checks.introduce(loader, len(order), it, tensors))
    checks.compare(hellos, hosts)
    it.keep_frozen(checks.frozen_everywhere(hellos))

    def set_order(theirs: list[Any]) -> None:
        order[:] = theirs

    parts = tensors | {
        "the order": StatePart(zlib.crc32(repr(order).encode()), lambda: order, set_order),
        "the history": it.history_part(),
        "the schedule": it.schedule_part(),
    }
    passes, broken = it.earlier.count, it.weight_not_finite()
    changed = changed_since(it.earlier.after_last, tensors)
    # A forward pass alone can change buffers, so changed weights count for more.
    news = bool(changed & it.weights.keys()), bool(changed), bool(it.optimizer.state)
    claim = tuple(map(int, (not broken, passes, *news)))
    source, accounts, agreed = company.agree(OPENING, claim, Account(not_finite=broken), parts)
    if accounts[source].not_finite:
        raise NbdistError(
            f"nbdist.together took no step: {describe_nan(accounts, hosts)}. "
            "Load a checkpoint, or build the model again."
        )
    if broken:
        it.clean_optimizer()
    if broken or it.earlier.count != passes:
        say(f"Took the trained model from {name_with_hosts([source], hosts)}.")
    peers = {
        rank: hellos[rank] for rank in accounts if hellos[rank].passes == hellos[source].passes
    }
    _say_differences(peers, source, hosts, is_scheduled=it.schedule.scheduler is not None)
    it.begin_pass(agreed)


def _say_differences(
    hellos: Mapping[int, Hello], source: int, hosts: Mapping[int, str], is_scheduled: bool
) -> None:
    kept = hellos[source]

    def say_replaced(what: str, ranks: list[int]) -> None:
        theirs, sources = name_with_hosts(ranks, hosts), name_with_hosts([source], hosts)
        say(f"The {what} differed, so {theirs} took those of {sources}.")

    if ranks := [rank for rank, hello in hellos.items() if hello.tensors != kept.tensors]:
        say_replaced("weights or buffers", ranks)
    if ranks := [rank for rank, hello in hellos.items() if hello.rates != kept.rates]:
        if is_scheduled:
            say_replaced("learning rates", ranks)
        else:
            each = "; ".join(f"rank {rank} has {hellos[rank].rates}" for rank in sorted(hellos))
            say(
                f"The ranks' learning rates differ: {each}. If a scheduler sets them, pass it to "
                "nbdist.together after the optimizer."
            )


def _greet(company: Company, hello: Hello) -> dict[int, Hello]:
    try:
        return company.greet(hello)
    except CollectiveError as error:
        if not company.channel.number:
            raise
        cause = str(error).removesuffix(
            company.channel.fault.advice if company.channel.fault else ""
        )
        raise type(error)(
            f"{cause.strip()}\nThe ranks began different numbers of passes. A counter in the loop, "
            "such as one that breaks at `max_steps`, counts only its own rank's batches. Decide "
            "after a pass, from what is equal on all ranks: the epoch, or `scheduler.last_epoch`. "
            f"Run one pass at a time, and none inside another's loop. {INTACT}"
        ) from None
