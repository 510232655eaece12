"""The steps of `nbdist.spread` on several ranks: measure, place, load and convert."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from nbdist.errors import CollectiveMismatch, NbdistError
from nbdist.features.spread import loading, measuring, modules, weight_files
from nbdist.features.spread.connection import Connection
from nbdist.features.spread.members import Members
from nbdist.features.spread.pipeline import Pipeline
from nbdist.features.spread.placement import FreeMemory, place, too_large
from nbdist.ranks import name_with_hosts
from nbdist.wording import first_few


def spread_over(
    members: Members,
    device: torch.device,
    name: str,
    load: loading.Load,
    shares: Sequence[float] | None,
) -> Any:
    connection = members.connect("nbdist.spread")
    empty, options = loading.build_empty(load)
    if str(options.pretrained_model_name_or_path) != name:
        raise NbdistError(
            f"{name} is an adapter. Spread {options.pretrained_model_name_or_path}, and pass that "
            "model to PeftModel.from_pretrained."
        )
    path = measuring.find_layers(empty)
    sizes = measuring.measure(empty, path, options.hf_quantizer)
    free = measuring.free_memory(device)
    memory = FreeMemory(members.rank, members.hosts[members.rank], str(device), free)
    request = type(empty).__name__, str(options.dtype), sizes, shares
    answers = connection.all_gather("sizes", (request, memory))
    if odd := [rank for rank, (theirs, _) in answers.items() if theirs != request]:
        raise CollectiveMismatch(
            f"nbdist.spread got another model, dtype or shares on "
            f"{name_with_hosts(odd, members.hosts)} than on rank {members.rank}. "
            "Pass the same on every rank."
        )
    _check_alike(members, connection, name, "settings", _settings(empty.config.to_dict()))
    memories = [memory for _, memory in answers.values()]
    if (placement := place(sizes, memories, shares)) is None:
        smaller = measuring.smaller_sizes(empty, path, options.hf_quantizer)
        raise too_large(sizes, smaller, memories, shares)
    members.layers = placement.layers
    is_on_host = placement.embedding_on_host and device.type == "cuda"
    on_host = measuring.movable_embedding(empty) if is_on_host else ""
    own = placement.layers[members.rank]
    model, missing, files = loading.load_part(load, empty, options, path, own, on_host)
    if on_host:
        modules.keep_on_host(model.get_submodule(on_host))
    pipeline = Pipeline(members, model.get_submodule(path))
    modules.convert(model, path, pipeline, device)
    shared = pipeline.checksums(pipeline.shared_weights(model))
    drawn = dict.fromkeys(missing.intersection(shared))  # All must lack those, or none.
    checksums = weight_files.sample_checksums(files) | shared | drawn
    _check_alike(members, connection, name, "weights", checksums)
    connection.flush()
    print(placement.summary(sizes))
    return model


def _check_alike(
    members: Members, connection: Connection, name: str, what: str, ours: dict[str, Any]
) -> None:
    """A rank has only some of the files, and its transformers may know other settings."""
    for rank, theirs in connection.all_gather(what, ours).items():
        if differing := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
            raise CollectiveMismatch(
                f"{name} has other {what} on {name_with_hosts([rank], members.hosts)} than on "
                f"rank {members.rank}: see {first_few(differing)}. Give every machine the same "
                "files, and pass the same `revision` and other arguments."
            )


def _settings(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Flattened, without those that say where it came from."""
    found: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            found |= _settings(value, f"{prefix}{key}.")
        elif not str(key).startswith(("_", "transformers_version")):
            found[f"{prefix}{key}"] = json.dumps(value, default=lambda it: type(it).__name__)
    return found
