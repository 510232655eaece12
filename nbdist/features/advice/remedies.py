"""What to do about a missing file, variable, module or rank, and about models that differ. Pure."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping

from nbdist.protocol.frames import Host
from nbdist.protocol.messages import CellFault
from nbdist.ranks import format_ranks, name_ranks

# How torch, Trainer, Accelerate, Lightning and peft say that a checkpoint is not there.
_NO_CHECKPOINT = re.compile(
    r"FileNotFoundError|No such file or directory|(directory|folder).* does not exist"
    r"|valid checkpoint|no file named|Can't find '|metadata is None"
)

# How a library asks for a package that it can do without.
_PIP_LINE = re.compile(r"""pip install (?:-\S+ )*['"]?(\w[\w-]*(?:\[[\w,-]+\])?)(?![\w+:/-])""")
# Common modules that come from a package of another name.
_PACKAGE_OF = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "etcd": "python-etcd",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "google": "protobuf",
    "hydra": "hydra-core",
    "mpl_toolkits": "matplotlib",
    "open_clip": "open-clip-torch",
    "PIL": "pillow",
    "pkg_resources": "setuptools",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "umap": "umap-learn",
    "whisper": "openai-whisper",
    "yaml": "pyyaml",
}


FOR_FRESH_KERNEL = "`%dist_resync NAME…` copies them to it"
FOR_EMPTY_RANKS = (
    "`%dist_resync NAME…` copies them from the other ranks, as in `%dist_resync model optimizer`"
)
FOR_EARLIER_OUTPUT = "%dist_output shows what they last ran."
FOR_FULL_QUEUE = "For many trials, use %dist_map."


def for_whole_output(cell: int) -> str:
    return f"`%dist_output {cell}` shows all its output"


def for_differing_model(name: str) -> str:
    if name.isidentifier():
        return f"Before training on, run `%dist_resync {name}`, and name its optimizer too."
    return (
        "Before training on, put it and its optimizer in variables on all ranks, as in "
        "`model = trainer.model`, and run `%dist_resync model optimizer`."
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
    package_in_notebook: Callable[[str], str] = lambda module: "",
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
        asked = fault.name.endswith(("ImportError", "ModuleNotFoundError"))
        return _to_install(it[1]) if asked and (it := _PIP_LINE.search(fault.message)) else ""
    if fault.name == "NameError":
        return _for_name(fault.missing, notebook_has(fault.missing), len(ranks) < len(hosts))
    if fault.name == "ModuleNotFoundError":
        if path := path_of_module(fault.missing.partition(".")[0]):
            return f"{path} lies beside the notebook, not on {host.name}: `%dist_upload {path}`."
        return _for_module(fault.missing, host, package_in_notebook(fault.missing))
    return ""


def _for_module(module: str, host: Host, package: str) -> str:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return f"{module} is part of Python, but not of the one on {host.name} ({host.system})."
    if top in ("torch", "nbdist") or not re.fullmatch(r"[A-Za-z]\w*", top, re.ASCII):
        return ""
    if known := package or _PACKAGE_OF.get(top):
        return _to_install(known)
    return f"If {top} is a package, {_to_install(top.replace('_', '-'))}"


def _to_install(package: str) -> str:
    return f"`%dist_install {package}` installs it on every machine."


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
