"""A repository's name, and which of its files loading needs. Pure."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from nbdist.disk.paths import portable
from nbdist.errors import NbdistError

_ADDRESS = re.compile(r"hf:[/\\]+|https?:[/\\]+(www\.)?(huggingface|hf)\.co[/\\]", re.I)
_PART = r"\w([\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?!.*(--|\.\.)){_PART}(/{_PART})?", re.A)

_NEVER_LOADED = re.compile(
    r"(^|/)(\.|(onnx|openvino|coreml|original|metal|runs|checkpoint-[0-9]+|.*\.mlpackage)/)"
    r"|(^|/)(optimizer|scheduler|scaler|rng_state[^/]*|training_args)\.(bin|pth?)$|\.tfevents\."
    r"|\.(png|jpe?g|gif|webp|svg|pdf|mp4|mp3|wav|flac|ipynb)$",
    re.I,
)
_OTHER_RUNTIMES = re.compile(
    r"\.(onnx|onnx[._]data|h5|keras|pb|tflite|msgpack|ot|gguf|ggml|mlmodel|nemo)(\.index\.json)?$"
    r"|(^|/)openvino_",
    re.I,
)
_SAFETENSORS = re.compile(r"\.safetensors$")
_PICKLED = re.compile(r"(model|consolidated)[^/]*\.(bin|pth?)(\.index\.json)?$|\.ckpt$")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|ema|non_ema)[.-]|(^|/)consolidated")
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})")


class Repository(Struct, frozen=True):
    kind: Literal["model", "dataset"]
    name: str

    @property
    def folder(self) -> str:
        """Its name in a cache."""
        return f"{self.kind}s--{self.name.replace('/', '--')}"


def parse_repository(typed: str) -> Repository | None:
    """None for an ordinary path. The address of a repository's page names it too."""
    if not (address := _ADDRESS.match(typed)):
        return None
    rest = typed[address.end() :].replace("\\", "/").removesuffix("/")
    is_dataset = rest.startswith("datasets/")
    name = rest.removeprefix("datasets/" if is_dataset else "models/")
    if not is_name(name):
        raise NbdistError(
            f"{typed} is not a whole repository: write hf://ORG/NAME or hf://datasets/ORG/NAME, "
            "with no file or revision after it."
        )
    return Repository("dataset" if is_dataset else "model", name)


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def needed_files(repository: Repository, paths: Iterable[str]) -> list[str]:
    """Of a model, one format of weights in each folder, and all the small files around them."""
    if repository.kind == "dataset":
        return sorted(it for it in paths if not it.startswith("."))
    by_folder = defaultdict(list)
    for path in paths:
        if not (_NEVER_LOADED.search(path) or _OTHER_RUNTIMES.search(path)) and _travels(path):
            by_folder[posixpath.dirname(path)].append(path)
    if "model_index.json" in by_folder[""]:  # diffusers loads the subfolders' weights.
        by_folder[""] = [it for it in by_folder[""] if not is_weights(it)]
    return sorted(path for files in by_folder.values() for path in _one_format(files))


def _one_format(files: list[str]) -> list[str]:
    if any(is_weights(it) and not _VARIANT.search(it) for it in files):
        files = [it for it in files if not _VARIANT.search(it)]
    # An adapter's safetensors are no reason to drop the pickled model beside it.
    safe = {"adapter_model" in it for it in files if _SAFETENSORS.search(it)}
    return [it for it in files if not (_PICKLED.search(it) and ("adapter_model" in it) in safe)]


def _travels(path: str) -> bool:
    try:
        return bool(portable(path))
    except NbdistError:
        return False


def is_weights(path: str) -> bool:
    """In a format that PyTorch loads."""
    return not path.endswith(".json") and bool(_SAFETENSORS.search(path) or _PICKLED.search(path))


def is_for_other_runtimes(paths: Iterable[str]) -> bool:
    formats = {is_weights(it) for it in paths if is_weights(it) or _OTHER_RUNTIMES.search(it)}
    return formats == {False}


def what_is_lacking(repository: Repository, files: list[str]) -> str:
    """As far as the names tell, in a cache that cannot be compared with the hub."""
    shards = Counter(found.groups() for it in files if (found := _SHARD.match(it)))
    for (stem, total), count in shards.items():
        if count < int(total):
            return f"{int(total) - count} of the {int(total)} parts of {stem}"
    if repository.kind == "model":
        return "" if any(map(is_weights, files)) else "its weights"
    return "" if set(files) - {"README.md"} else "its data"
