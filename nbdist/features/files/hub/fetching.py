"""Bringing a repository into the laptop's cache, with the laptop's own login."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbdist.disk.paths import portable
from nbdist.disk.walking import MAX_FILES
from nbdist.errors import NbdistError, describe
from nbdist.features.files.hub import cache
from nbdist.features.files.hub import repository as rules
from nbdist.features.files.hub.cache import UploadedVersion
from nbdist.features.files.hub.repository import Repository
from nbdist.wording import first_few

_HUB_SECONDS = 10


@dataclass(frozen=True)
class Fetched:
    record: UploadedVersion
    snapshot: Path
    note: str = ""

    @property
    def base_model(self) -> Repository | None:
        """The one that an adapter is loaded on, unless that was a folder of its author's."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            config = json.loads((self.snapshot / "adapter_config.json").read_bytes())
            if rules.is_name(name := config["base_model_name_or_path"]):
                return Repository("model", name)
        return None


def fetch(repository: Repository) -> Fetched:
    try:
        from huggingface_hub import HfApi
    except ImportError:
        raise NbdistError(
            "hf:// needs huggingface_hub on the laptop: run `%pip install huggingface_hub`."
        ) from None
    api, folder, note = HfApi(), cache.cache_folder(), ""
    try:
        facts = api.repo_info(
            repository.name, repo_type=repository.kind, timeout=_HUB_SECONDS, files_metadata=True
        )
    except Exception as error:  # Each release of the library has other errors for no network.
        record = _cached(folder, repository, _explain(repository, error))
        note = (
            f"{repository.name} could not be compared with the hub, so this is only what the "
            f"laptop had cached: {first_few(record.files)}."
        )
    else:
        record = _download(api, folder, repository, facts)
    cache.adopt(folder, repository, record)
    return Fetched(record, folder / cache.snapshot_path(repository, record.commit), note)


def _download(api: Any, folder: Path, repository: Repository, facts: Any) -> UploadedVersion:
    sizes = {it.rfilename: it.size or 0 for it in facts.siblings}
    files = rules.needed_files(repository, sizes)
    if len(files) > MAX_FILES or (
        repository.kind == "model" and rules.is_for_other_runtimes(sizes)
    ):
        why = f"over {MAX_FILES:,} files" if len(files) > MAX_FILES else "no weights for PyTorch"
        raise NbdistError(
            f"{repository.name} has {why}. Download what you need into a folder, and send that "
            "with `%dist_upload FOLDER --as NAME`."
        )
    snapshot = folder / cache.snapshot_path(repository, facts.sha)
    absent = [it for it in files if not (snapshot / portable(it)).is_file()]
    cache.check_room(folder, repository, sum(sizes[it] for it in absent))
    try:
        for path in absent:
            api.hf_hub_download(
                repository.name, path, repo_type=repository.kind, revision=facts.sha
            )
    except Exception as error:
        raise NbdistError(_explain(repository, error)) from None
    return UploadedVersion(facts.sha, files, sorted(sizes.keys() - set(files)))


def _cached(folder: Path, repository: Repository, why_no_hub: str) -> UploadedVersion:
    if (commit := cache.main_commit(folder, repository)) is None:
        raise NbdistError(why_no_hub)
    snapshot = folder / cache.snapshot_path(repository, commit)
    present = [it.relative_to(snapshot).as_posix() for it in snapshot.rglob("*") if it.is_file()]
    files = rules.needed_files(repository, present)
    if earlier := cache.uploaded_version(folder, repository):
        return UploadedVersion(commit, files, earlier.left_out)
    if lacking := rules.what_is_lacking(repository, files):
        raise NbdistError(f"The laptop's copy of {repository.name} lacks {lacking}. {why_no_hub}")
    return UploadedVersion(commit, files, [])


def _explain(repository: Repository, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    name, is_model = repository.name, repository.kind == "model"
    if isinstance(error, GatedRepoError):
        page = f"https://huggingface.co/{'' if is_model else 'datasets/'}{name}"
        return (
            f"{name} is gated: ask for access at {page}, and log in on the laptop with "
            "`hf auth login`. The PCs need no login."
        )
    if isinstance(error, RepositoryNotFoundError):
        other = f"a data set is hf://datasets/{name}" if is_model else f"a model is hf://{name}"
        return (
            f"The hub has no {repository.kind} {name}: check the spelling ({other}). If it is "
            "private, log in on the laptop with `hf auth login`."
        )
    reason = describe(error).partition("\n")[0].rstrip(".")
    return f"The laptop could not download {name} ({reason}): check its connection, and try again."
