"""What to do about a missing file, variable, module or rank. Pure."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from nbdist.protocol.frames import Host
from nbdist.protocol.messages import CellFault
from nbdist.ranks import format_ranks, name_ranks

# How torch, Trainer, Accelerate, Lightning and peft say that a checkpoint is not there.
_NO_CHECKPOINT = re.compile(
    r"FileNotFoundError|No such file or directory|(directory|folder).* does not exist"
    r"|valid checkpoint|no file named|Can't find '|metadata is None"
)


def for_left_behind(finished: Collection[int], lost: Collection[int]) -> str:
    return (
        f"The cell finished on {name_ranks(finished)}, with the trained model. To train "
        f"with {name_ranks(lost)} again, make the data, the model and the optimizer there alone "
        f"(--ranks {format_ranks(lost)}): the next training fills them."
    )


def for_fault(
    ranks: list[int],
    fault: CellFault,
    hosts: Mapping[int, Host],
    notebook_has: Callable[[str], bool],
    path_of_module: Callable[[str], str],
) -> str:
    rank = ranks[0]
    if (host := hosts.get(rank)) is None:  # Removed since, and shown again.
        return ""
    if _lacks_a_file(fault, hosts.values()):
        return (
            f"Rank {rank} works in {host.folder} on {host.name}, and machines do not share files "
            f"unless told to: `%dist_share {_folder_of(fault.missing)}` keeps a folder the same on "
            "all of them, at each barrier and cell. Once only, %dist_download fetches a file from "
            "the rank that has it, and %dist_upload sends it on."
        )
    if not fault.missing:
        return ""
    if fault.name == "NameError":
        return _for_name(fault.missing, notebook_has(fault.missing), len(ranks) < len(hosts))
    if fault.name == "ModuleNotFoundError":
        if path := path_of_module(fault.missing.partition(".")[0]):
            return f"{path} lies beside the notebook, not on {host.name}: `%dist_upload {path}`."
        return f"To install a package on {host.name}: `%distributed --ranks {rank} %pip install …`."
    return ""


def _for_name(name: str, notebook_has_it: bool, others_may_have_it: bool) -> str:
    push, resync = f"`%dist_push {name}`", f"If another rank has {name}, `%dist_resync {name}`"
    if not notebook_has_it:
        return f"{resync} copies it." if others_may_have_it else ""
    if others_may_have_it:
        return f"{resync} copies it; {push} sends the notebook's."
    return f"{name} exists only in the notebook: {push} sends it."


def _lacks_a_file(fault: CellFault, hosts: Iterable[Host]) -> bool:
    if fault.name == "FileNotFoundError" and fault.missing:
        return True
    apart = len({(host.name, host.address, host.folder) for host in hosts}) > 1
    return apart and bool(_NO_CHECKPOINT.search(f"{fault.name}: {fault.message}"))


def _folder_of(missing: str) -> str:
    """The one to share, where the path tells it and it can be typed bare."""
    found = re.match(r"(?:\.[/\\])?(\w[\w.-]*)[/\\]", missing)
    return found[1] if found else "FOLDER"
