"""The start of a pass: comparing the ranks, and choosing whose state all begin with."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from nbdist.errors import CollectiveError, NbdistError
from nbdist.features.together import checks
from nbdist.features.together.accumulation.lockstep import lockstep
from nbdist.features.together.accumulation.rounding import remove_rounding
from nbdist.features.together.messages import Fingerprint, PassStats
from nbdist.features.together.notices import say
from nbdist.features.together.peers import OPENING, Peers
from nbdist.features.together.replica import ModelReplica, changed_since
from nbdist.features.together.summary import describe_nan
from nbdist.group.channels import Channel, Channels
from nbdist.group.models.training_state import StatePart
from nbdist.group.rules.phrases import INTACT
from nbdist.ranks import name_with_hosts


def open_pass(
    channels: Channels,
    peers: Peers,
    loader: DataLoader[Any] | None,
    order: list[Any],
    replica: ModelReplica,
) -> bool:
    """Afterwards all ranks have the same weights and `order`. A stream has no `loader`.

    False if frozen weights differed by rounding. Making them equal takes another channel, so call
    again with new `peers`.
    """
    hosts, tensors = peers.channel.hosts, replica.tensor_parts()
    own = checks.fingerprint_of(loader, len(order), replica, tensors)
    with naming_counters(peers.channel):
        fingerprints = peers.swap_fingerprints(own)
    if unequal := _unequal_frozen(replica, own, fingerprints):
        with lockstep(channels) as ranks:
            if remove_rounding(ranks, unequal, tensors, (own.passes,)):
                return False
    checks.compare(fingerprints, hosts)
    replica.keep_frozen(checks.frozen_everywhere(fingerprints))

    def set_order(theirs: list[Any]) -> None:
        order[:] = theirs

    parts = tensors | {
        "the order": StatePart(zlib.crc32(repr(order).encode()), lambda: order, set_order),
        "the history": replica.history_part(),
        "the schedule": replica.schedule_part(),
    }
    passes, broken = replica.earlier.count, replica.weight_not_finite()
    changed = changed_since(replica.earlier.after_last, tensors)
    # A forward pass alone can change buffers, so changed weights count for more.
    news = bool(changed & replica.weights.keys()), bool(changed), bool(replica.optimizer.state)
    frozen_news = len(own.changed)
    claim = tuple(map(int, (not broken, passes, *news, frozen_news)))
    source, all_stats, agreed = peers.agree(OPENING, claim, PassStats(not_finite=broken), parts)
    if all_stats[source].not_finite:
        raise NbdistError(
            f"nbdist.together took no step: {describe_nan(all_stats, hosts)}. "
            "Load a checkpoint, or build the model again."
        )
    if broken:
        replica.clean_optimizer()
    if broken or replica.earlier.count != passes:
        say(f"Took the trained model from {name_with_hosts([source], hosts)}.")
    alike = {
        rank: fingerprints[rank]
        for rank in all_stats
        if fingerprints[rank].passes == fingerprints[source].passes
    }
    _say_differences(alike, source, hosts, is_scheduled=replica.schedule.scheduler is not None)
    replica.begin_pass(agreed)
    return True


def _unequal_frozen(
    replica: ModelReplica, own: Fingerprint, fingerprints: Mapping[int, Fingerprint]
) -> dict[str, Tensor]:
    """Those that must be equal. None, if the models themselves differ."""
    if any(it.model != own.model for it in fingerprints.values()):
        return {}
    return {
        name: replica.weights[name]
        for name in sorted(checks.fixed_weights(fingerprints))
        if any(it.frozen[name] != own.frozen[name] for it in fingerprints.values())
    }


def _say_differences(
    fingerprints: Mapping[int, Fingerprint],
    source: int,
    hosts: Mapping[int, str],
    is_scheduled: bool,
) -> None:
    kept = fingerprints[source]

    def say_replaced(what: str, ranks: list[int]) -> None:
        theirs, sources = name_with_hosts(ranks, hosts), name_with_hosts([source], hosts)
        say(f"The {what} differed, so {theirs} took those of {sources}.")

    if ranks := [
        rank for rank, fingerprint in fingerprints.items() if fingerprint.tensors != kept.tensors
    ]:
        say_replaced("weights or buffers", ranks)
    if ranks := [
        rank for rank, fingerprint in fingerprints.items() if fingerprint.rates != kept.rates
    ]:
        if is_scheduled:
            say_replaced("learning rates", ranks)
        else:
            each = "; ".join(
                f"rank {rank} has {fingerprints[rank].rates}" for rank in sorted(fingerprints)
            )
            say(
                f"The ranks' learning rates differ: {each}. If a scheduler sets them, pass it to "
                "nbdist.together after the optimizer."
            )


@contextlib.contextmanager
def naming_counters(channel: Channel) -> Iterator[None]:
    """For a pass's first exchange, to which a rank that left its loops early never comes."""
    try:
        yield
    except CollectiveError as error:
        if not channel.number:
            raise
        cause = str(error).removesuffix(channel.fault.advice if channel.fault else "")
        raise type(error)(
            f"{cause.strip()}\nThe ranks began different numbers of passes. A counter in the loop, "
            "such as one that breaks at `max_steps`, counts only its own rank's batches. Decide "
            "after a pass, from what is equal on all ranks: the epoch, or `scheduler.last_epoch`. "
            f"Run one pass at a time, and none inside another's loop. {INTACT}"
        ) from None
