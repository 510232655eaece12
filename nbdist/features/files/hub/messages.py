"""From the notebook to an agent, except the last, which is for a rank."""

from nbdist.features.files.hub.cache import UploadedVersion
from nbdist.features.files.hub.repository import Repository
from nbdist.protocol.chunks import Entry
from nbdist.protocol.encoding import Request


class CompareHubCache(Request[list[Entry]], tag="files.compare_hub_cache"):
    """Like `CompareFiles`, but it also finds a file in the repository's other versions."""

    transfer: int
    cache: str
    repository: Repository
    entries: list[Entry]


class AdoptVersion(Request[None], tag="files.adopt_version"):
    """All its files have arrived."""

    cache: str
    repository: Repository
    record: UploadedVersion


class FindHubCache(Request[str], tag="files.find_hub_cache"):
    """Answered with the folder of that rank's Hugging Face cache."""
