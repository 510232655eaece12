"""The kinds of model that every rank follows."""

from nbdist.group.models.ddp import watch_ddp
from nbdist.group.models.fsdp import watch_fsdp
from nbdist.group.models.registry import Models
from nbdist.patches import Patches


def torch_models(patches: Patches) -> Models:
    models = Models(patches)
    watch_ddp(patches, models)
    watch_fsdp(patches, models)
    return models
