"""`nbdist.spread`, and the patches by which torch, PEFT and Trainer see a spread model whole."""

import functools
import math
import os
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from nbdist.errors import NbdistError
from nbdist.features.spread import gradients, saving, trainer
from nbdist.features.spread.members import Members
from nbdist.group.solo import is_solo

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

# Each would place, fetch or return the model in another way.
_REFUSED = (
    "device_map",
    "device_mesh",
    "distributed_config",
    "gguf_file",
    "max_memory",
    "output_loading_info",
    "state_dict",
    "tp_plan",
)

_host: "RankHost | None" = None
_models_made: Counter[int] = Counter()  # By cell.


def install(host: "RankHost") -> None:
    global _host
    _host = host
    gradients.install(host.patches)
    saving.install(host.patches)
    trainer.install(host.patches)


def spread(
    name_or_folder: str | os.PathLike[str],
    *,
    shares: Sequence[float] | None = None,
    kind: Any = None,
    **from_pretrained: Any,
) -> Any:
    """Load a transformers model with its layers divided among the cell's ranks.

    They are divided by free memory, or in the proportions `shares`. `kind` is the model's class,
    by default AutoModelForCausalLM. Every rank gets an ordinary model, and calls it with the same
    inputs. Outside a cluster, or on one rank, this is `from_pretrained`.

        model = nbdist.spread("Qwen/Qwen2.5-7B-Instruct", dtype=torch.float16)
    """
    try:
        import transformers
    except ModuleNotFoundError:
        raise NbdistError(
            "nbdist.spread needs two packages here: `%dist_install transformers accelerate`, "
            "or pip outside a cluster."
        ) from None
    name = os.fspath(name_or_folder)
    kind = kind or transformers.AutoModelForCausalLM
    if not hasattr(kind, "from_pretrained"):
        raise NbdistError(f"`kind` must be a class such as AutoModelForCausalLM, not {kind!r}.")
    if _host is None or (cell := _host.cell) is None:
        return kind.from_pretrained(name, **from_pretrained)
    on_device = {"device_map": {"": _host.device}}
    if len(cell.ranks) == 1 or (is_solo() and not cell.together):
        return kind.from_pretrained(name, **on_device | from_pretrained)
    if from_pretrained.get("device_map") == "auto":
        del from_pretrained["device_map"]
    if refused := [key for key in _REFUSED if from_pretrained.get(key)]:
        raise NbdistError(f"nbdist.spread loads and places the model itself: drop {refused[0]}.")
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise NbdistError(
            f"nbdist.spread needs transformers 5, not {transformers.__version__}: upgrade it."
        )
    shares = None if shares is None else _checked(shares, len(cell.ranks))
    from nbdist.features.spread.spreading import spread_over

    _models_made[cell.id] += 1
    members = Members(_host, f"spread {cell.id}.{_models_made[cell.id]}")
    load = functools.partial(kind.from_pretrained, name, **from_pretrained | on_device)
    return spread_over(members, _host.device, name, load, shares)


def _checked(shares: Any, count: int) -> list[float]:
    values = list(shares) if isinstance(shares, Sequence) else []
    are_sound = all(isinstance(it, Real) and 0 <= float(it) < math.inf for it in values)
    if len(values) == count and are_sound and any(values):
        return list(map(float, values))
    raise NbdistError(
        f"`shares` takes a number for each of the cell's {count} ranks, none negative and not "
        f"all 0, such as {[2] + [1] * (count - 1)}. It got {shares!r}."
    )
