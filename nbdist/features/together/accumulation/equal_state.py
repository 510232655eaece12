"""Checking that the ranks begin with one model, and copying what may be copied."""

from collections.abc import Mapping
from typing import Any

import torch

from nbdist.errors import CollectiveMismatch, NbdistError
from nbdist.features.together import checks
from nbdist.features.together.accumulation.lockstep import Lockstep
from nbdist.features.together.accumulation.rounding import remove_rounding
from nbdist.features.together.messages import Fingerprint
from nbdist.features.together.notices import say
from nbdist.features.together.replica import ModelReplica, changed_since
from nbdist.group.models import training_state
from nbdist.group.models.training_state import StatePart
from nbdist.group.rules.phrases import INTACT


def begin_equal(
    ranks: Lockstep, replica: ModelReplica, settings: Mapping[str, Any], adopts_weights: bool
) -> None:
    """Unless it `adopts_weights`, only a model that the ranks have trained before is copied."""
    _check_optimizer(replica)
    tensors, everyones = _introduce(ranks, replica, settings)
    claim = everyones[ranks.rank][2]
    # Each kind apart: buffers that truly differ may be copied below, and frozen weights may not.
    for kind in (replica.weights, replica.buffers()):
        untrained = _untrained(kind, {rank: it[0] for rank, it in everyones.items()})
        if untrained and remove_rounding(ranks, untrained, tensors, claim):
            tensors, everyones = _introduce(ranks, replica, settings)
    fingerprints = {rank: fingerprint for rank, (fingerprint, *_) in everyones.items()}
    (first, (_, ours, _)), *others = everyones.items()
    for rank, (_, theirs, _) in others:
        for name in sorted(ours.keys() & theirs.keys()):
            if ours[name] != theirs[name]:
                raise CollectiveMismatch(
                    f"No step was taken, because the ranks differ in {name}: {ranks.name(first)} "
                    f"has {ours[name]}, where {ranks.name(rank)} has {theirs[name]}.\nGive every "
                    f"rank the same data and settings. {INTACT}"
                )
    checks.compare(fingerprints, ranks.channel.hosts)
    source = max(everyones, key=lambda rank: everyones[rank][2])
    if odd := [r for r, it in fingerprints.items() if it.tensors != fingerprints[source].tensors]:
        if not (adopts_weights or fingerprints[source].passes):
            raise CollectiveMismatch(
                f"No step was taken, because the weights differ between {ranks.name(source)} and "
                f"{ranks.name(*odd)}.\nBuild the model in a `%%distributed --together` cell, or "
                f"copy it with %dist_resync. {INTACT}"
            )
        say(f"The weights differed, so {ranks.name(*odd)} took those of {ranks.name(source)}.")
    optimizer = replica.history_part()
    state = training_state.optimizer_state(replica.model, replica.optimizer)
    checksum = hash((optimizer.checksum, training_state.checksum(state.values())))
    parts = {"the optimizer": optimizer._replace(checksum=checksum)}
    parts["the schedule"] = replica.schedule_part()
    agreed = copy_parts(ranks, tensors | parts, claim)
    replica.begin_pass(agreed)


def _introduce(
    ranks: Lockstep, replica: ModelReplica, settings: Mapping[str, Any]
) -> tuple[dict[str, StatePart], dict[int, tuple[Fingerprint, dict[str, Any], tuple[int, ...]]]]:
    """This rank's tensors, and each rank's fingerprint, settings and claim."""
    tensors = replica.tensor_parts()
    own = checks.fingerprint_of(None, 0, replica, tensors)
    earlier = replica.earlier
    # The rank that has trained this model furthest, alone or with others, gives its weights.
    is_changed = bool(changed_since(earlier.after_last, tensors))
    claim = earlier.count, is_changed, earlier.dealt_steps, len(own.changed)
    return tensors, ranks.values("the start of training", (own, dict(settings), claim))


def _untrained(
    tensors: dict[str, torch.Tensor], fingerprints: Mapping[int, Fingerprint]
) -> dict[str, torch.Tensor]:
    """Those that are still as each rank drew or loaded them. None, if the ranks are equal."""
    first, *others = everyones = list(fingerprints.values())
    if all(it.tensors == first.tensors for it in others) or any(
        it.model != first.model for it in others
    ):
        return {}
    if not any(it.passes for it in everyones):
        return tensors
    fixed = checks.fixed_weights(fingerprints)
    return {name: it for name, it in tensors.items() if name in fixed}


def copy_parts(
    ranks: Lockstep, parts: Mapping[str, StatePart], claim: tuple[int, ...] = ()
) -> dict[str, int]:
    """From the lowest rank with the greatest claim. Returns the checksums that all now have."""
    own = {name: part.checksum for name, part in parts.items()}
    while True:
        everyones = ranks.values("a comparison of weights", (claim, own))
        source = max(everyones, key=lambda rank: everyones[rank][0])
        kept = everyones[source][1]
        differing = [n for n in kept if any(it.get(n) != kept[n] for _, it in everyones.values())]
        if not differing:
            return kept
        dumps = [parts[name].dump() for name in differing if source == ranks.rank]
        ranks.hold_stop()  # It must not leave half of each model.
        copies = ranks.gather("a copy of weights", payload=dumps).get(source)
        for name, data in zip(differing, copies.payload if copies else (), strict=False):
            if own[name] != kept[name]:
                parts[name].load(data)
        ranks.release_stop()
        if copies:  # Otherwise the source has gone.
            return kept


def _check_optimizer(replica: ModelReplica) -> None:
    kind = type(getattr(replica.optimizer, "optimizer", replica.optimizer)).__name__
    has_hooks = any(it._post_accumulate_grad_hooks for it in replica.weights.values())
    if kind in ("LBFGS", "Lomo", "AdaLomo") or has_hooks:
        raise NbdistError(
            f"These batches cannot be dealt: {kind} does not take one step from the sum of their "
            "gradients. Use an optimizer such as AdamW, with no step in the backward pass, or "
            "train on one rank."
        )
