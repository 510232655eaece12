"""What `together` refuses, before any step."""

import zlib
from collections.abc import Collection, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset

from nbdist.errors import CollectiveMismatch, NbdistError
from nbdist.features.together.messages import Fingerprint
from nbdist.features.together.replica import ModelReplica, changed_since
from nbdist.features.together.samples import (
    differing_field,
    forget_samples,
    sample_items,
    sample_scales,
)
from nbdist.features.together.schedule import learning_rates, position_of
from nbdist.group.models.training_state import StatePart
from nbdist.group.rules.phrases import INTACT
from nbdist.group.transport.staging import dtype_name
from nbdist.ranks import name_with_hosts


def check_arguments(loader: Any, model: Any, optimizer: Any, scheduler: Any, exact: bool) -> None:
    if problem := (
        ("" if exact else _loader_problem(loader))
        or _sampler_problem(loader)
        or _model_problem(model)
        or _other_problem(model, optimizer, scheduler)
    ):
        raise NbdistError(f"nbdist.together {problem}")


def _loader_problem(loader: Any) -> str:
    if not isinstance(loader, DataLoader):
        return (
            f"takes a DataLoader first, not a {type(loader).__name__}. "
            "Put tqdm or enumerate around `together(...)`, not around the loader."
        )
    return ""


def _sampler_problem(loader: Any) -> str:
    batches = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)):
        if max(getattr(sampler, name, 1) for name in ("num_replicas", "num_processes")) > 1:
            return (
                f"shares the batches out itself, and a {type(sampler).__name__} would hide most "
                "of them. Give it the loader of a single GPU, with shuffle=True."
            )
    return ""


def _model_problem(model: Any) -> str:
    if not isinstance(model, torch.nn.Module):
        return f"takes the model second, not a {type(model).__name__}."
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return (
                "takes the place of DistributedDataParallel, which waits for all ranks at every "
                "step. Unwrap the model: `model = model.module`."
            )
        if isinstance(module, torch.nn.SyncBatchNorm):
            return "lets each rank step alone, which SyncBatchNorm cannot. Use plain BatchNorm."
    weights = list(model.parameters())
    if any(hasattr(weight, "to_local") for weight in weights):
        return "needs the whole model on each rank, and this one is sharded. Drop fully_shard."
    if any(map(torch.nn.parameter.is_lazy, weights)):
        return "needs the model's weights, and a lazy layer has none yet. Run one batch through it."
    if not any(weight.requires_grad and weight.numel() for weight in weights):
        return "found no weight to train: all of this model's are frozen."
    return ""


def _other_problem(model: torch.nn.Module, optimizer: Any, scheduler: Any) -> str:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return f"takes the optimizer third, not a {type(optimizer).__name__}."
    own = set(model.parameters())
    optimized = [weight for group in optimizer.param_groups for weight in group["params"]]
    if any(weight.requires_grad and weight not in own for weight in optimized):
        return (
            "shares only the model's weights, and the optimizer trains others. Make the optimizer "
            "again from this model, or pass torch.nn.ModuleList([...]) with all that it trains."
        )
    if scheduler is not None and position_of(scheduler) is None:
        return f"takes one of torch's schedulers, not a {type(scheduler).__name__}."
    return ""


def fingerprint_of(
    loader: DataLoader[Any] | None,
    batches: int,
    replica: ModelReplica,
    tensors: Mapping[str, StatePart],
) -> Fingerprint:
    model = [
        f"{name}, {dtype_name(weight.dtype)}{list(weight.shape)}"
        for name, weight in replica.weights.items()
    ]
    model += [f"the buffer {name}" for name in replica.buffers()]
    model.append("a scheduler" if replica.schedule.scheduler else "no scheduler")
    dataset: Any = () if loader is None else loader.dataset
    size = len(dataset) if hasattr(dataset, "__len__") else 0
    subset = 0
    while isinstance(dataset, Subset):
        subset = zlib.crc32(repr(list(map(int, dataset.indices))).encode(), subset)
        dataset = dataset.dataset
    return Fingerprint(
        model=model,
        frozen={name: tensors[name].checksum for name in replica.frozen},
        changed=sorted(
            changed_since(replica.earlier.before_first, tensors) & replica.frozen.keys()
        ),
        scales=sample_scales(replica.model),
        loader=f"{size:,} items in {batches:,} batches",
        subset=subset,
        samples={} if loader is None else sample_items(loader, size),
        passes=replica.earlier.count,
        tensors=zlib.crc32(repr([part.checksum for part in tensors.values()]).encode()),
        rates=learning_rates(replica.optimizer),
    )


def frozen_everywhere(fingerprints: Mapping[int, Fingerprint]) -> set[str]:
    return set.intersection(*(set(fingerprint.frozen) for fingerprint in fingerprints.values()))


def fixed_weights(fingerprints: Mapping[int, Fingerprint]) -> set[str]:
    """The frozen ones that must be equal. One that has changed, as an average does, is copied."""
    return frozen_everywhere(fingerprints).difference(*(it.changed for it in fingerprints.values()))


def compare(fingerprints: Mapping[int, Fingerprint], hosts: Mapping[int, str]) -> None:
    """Every rank reaches the same verdict."""
    (first, one), *rest = sorted(fingerprints.items())
    fixed = fixed_weights(fingerprints)
    for second, other in rest:
        if difference := _difference(one, other, fixed):
            forget_samples()
            a, b = (name_with_hosts([rank], hosts) for rank in (first, second))
            what, here, there, remedy = difference
            detail = f"{a} has {here}, where {b} has {there}" if here else f"{a} against {b}"
            raise CollectiveMismatch(
                f"nbdist.together took no step, because the {what} differ: {detail}.\n"
                f"{remedy} {INTACT}"
            )


def _difference(
    one: Fingerprint, other: Fingerprint, fixed: Collection[str]
) -> tuple[str, str, str, str] | None:
    for here, there in zip_longest(one.model, other.model, fillvalue="nothing"):
        if here != there:
            return "models", here, there, "Build the same model on every rank."
    remedy = "They do not travel: load them on every rank, or copy them with %dist_resync."
    if any(one.frozen[name] != other.frozen[name] for name in fixed):
        return "frozen weights", "", "", remedy
    if field := differing_field(one.scales, other.scales):
        return f"quantized weights' scales (`{field}`)", "", "", remedy
    remedy = "Give every rank the whole dataset, with the same batch size."
    if one.loader != other.loader:
        return "loaders", one.loader, other.loader, remedy
    if one.subset != other.subset:
        return "datasets' splits", "", "", "Give random_split a generator with a fixed seed."
    if field := differing_field(one.samples, other.samples):
        remedy = (
            f"Compare `{field}`. Load the same data in the same order on every rank, seed any that "
            "is random, and sort what comes from a set or a folder's listing."
        )
        return "datasets' items", "", "", remedy
    return None
