"""On a rank: what was uploaded loads from the cache, without asking the hub.

Files in the cache are not enough. For each optional file that a repository lacks, the library would
ask the hub and retry for 23 s, and a gated one would refuse a PC that has no token. So it is in
offline mode for an uploaded model alone. Other models and other revisions download as usual.
"""

import logging
import os
import re
import zlib
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from nbdist.features.files.hub import cache
from nbdist.features.files.hub.repository import Repository, is_name
from nbdist.patches import Patches

_NAME = r"(?P<name>[^/]+(/[^/]+)??)"
_READS = (
    re.compile(rf"/api/models/{_NAME}(/(revision|tree)/(?P<revision>[^/]+)(/.*)?)?"),
    re.compile(rf"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<file>.+)"),
)
_UPLOADED = "was sent by %dist_upload"


def install(patches: Patches) -> None:
    patches.wrap("huggingface_hub.utils._http:hf_request_event_hook", _before_request)
    patches.wrap("huggingface_hub.utils._http:UniqueRequestIdAdapter.send", _before_sending)
    patches.wrap("huggingface_hub.hf_api:file_exists", _file_exists)
    patches.wrap("datasets.load:dataset_module_factory", _find_dataset)
    # It would warn at each load that the hub is out of reach.
    logging.getLogger("huggingface_hub.hf_api").addFilter(lambda it: _UPLOADED not in str(it.msg))


def _uploaded(repository: Repository, revision: str | None) -> cache.UploadedVersion | None:
    if not is_name(repository.name):
        return None
    record = cache.uploaded_version(cache.cache_folder(), repository)
    return record if record and revision in (None, "main", record.commit) else None


def _before_request(plain: Callable[[Any], Any], request: Any) -> Any:
    _refuse_if_uploaded(request)
    return plain(request)


def _before_sending(
    plain: Callable[..., Any], adapter: Any, request: Any, *args: Any, **options: Any
) -> Any:
    _refuse_if_uploaded(request)
    return plain(adapter, request, *args, **options)


def _refuse_if_uploaded(request: Any) -> None:
    from huggingface_hub import constants, errors

    path = str(request.url).removeprefix(constants.ENDPOINT).partition("?")[0]
    found = next(filter(None, (it.fullmatch(path) for it in _READS)), None)
    if found and request.method in ("GET", "HEAD"):
        repository, file = Repository("model", found["name"]), found.groupdict().get("file", "")
        record = _uploaded(repository, found["revision"])
        if record and unquote(file) not in record.left_out:
            raise errors.OfflineModeIsEnabled(
                f"{repository.name} {_UPLOADED}, so this rank loads it from its usual cache, with "
                "no `cache_dir`. To ask the hub again, delete "
                f"{cache.cache_folder() / repository.folder / cache.RECORD}."
            )


def _file_exists(plain: Callable[..., bool], repo_id: str, filename: str, **options: Any) -> bool:
    """peft asks this, and does not expect offline mode for an answer."""
    is_model = options.get("repo_type") in (None, "model")
    if is_model and (record := _uploaded(Repository("model", repo_id), options.get("revision"))):
        return filename in record.files or filename in record.left_out
    return plain(repo_id, filename, **options)


def _find_dataset(
    plain: Callable[..., Any], path: str, revision: Any = None, *args: Any, **options: Any
) -> Any:
    """Without the hub, `load_dataset` never looks in the hub's cache, but it can read a folder."""
    repository = Repository("dataset", path.removeprefix("hf://datasets/"))
    if os.path.isdir(path) or not (record := _uploaded(repository, revision)):
        return plain(path, revision, *args, **options)
    folder = str(cache.cache_folder() / cache.snapshot_path(repository, record.commit))
    try:
        module = plain(folder, None, *args, **options)
    except FileNotFoundError:
        if options.get("data_files") or options.get("data_dir"):
            raise
        # It tells the format by the first configuration's files, which an offline laptop may have
        # lacked. Each configuration still reads only the files that the data set's card gives it.
        module = plain(folder, None, *args, **options | {"data_files": "**"})
    # Or the tables that it made of such a part would stand for the whole, once that has arrived.
    module.hash += f"{zlib.crc32(' '.join(record.files).encode()):x}"
    return module
