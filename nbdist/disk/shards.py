"""Tensors of which a rank holds only a part, as under FSDP. Copied alone, they look whole."""

from typing import Any

HOW_TO_GATHER = """\
Gather a model's state on every rank, outside any `if rank == 0`; rank 0 then has all of it:

    import torch.distributed.checkpoint.state_dict as sd
    options = sd.StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = sd.get_model_state_dict(model, options=options)

For an optimizer, it is sd.get_optimizer_state_dict(model, optimizer, options=options).
For one tensor, .full_tensor() gathers it, and .to_local() gives this rank's part."""


def is_distributed(tensor: Any) -> bool:
    """A DTensor or a ShardedTensor. Importing their classes would take a second."""
    return hasattr(tensor, "device_mesh") or hasattr(type(tensor), "local_shards")


def is_part(tensor: Any) -> bool:
    if not hasattr(tensor, "device_mesh"):
        return is_distributed(tensor)
    return any(
        not placement.is_replicate() and tensor.device_mesh.size(axis) > 1
        for axis, placement in enumerate(tensor.placements)
    )
