"""Copying a repository from the laptop's cache into those of the machines."""

from pathlib import Path

from msgspec.structs import replace

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.disk import copying
from nbdist.errors import NbdistError
from nbdist.features.files.hub import messages as m
from nbdist.features.files.hub.cache import cache_folder, snapshot_path
from nbdist.features.files.hub.fetching import Fetched, fetch
from nbdist.features.files.hub.repository import Repository
from nbdist.features.files.upload import Upload, size_of
from nbdist.protocol.chunks import Entry
from nbdist.ranks import group_equal, name_ranks
from nbdist.transfer.copying import new_transfer
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import counted, name_size

_IF_STOPPED = "Running it again fetches and sends only the files that have not arrived."


def upload_repository(host: ClusterHost, repository: Repository) -> None:
    """An adapter brings its base model, without which it cannot be loaded."""
    base = _upload(host, repository).base_model
    if base and base != repository:
        try:
            _upload(host, base)
        except NbdistError as error:
            raise NbdistError(
                f"{repository.name} arrived, but not its base model. {error}"
            ) from None


def _upload(host: ClusterHost, repository: Repository) -> Fetched:
    ranks = host.select(None, idle=False)
    with ProgressPanel(host.screen, f"Uploading {repository.name}", _IF_STOPPED) as progress:
        fetched = fetch(repository)
        news = dict.fromkeys(ranks, f"{repository.name} is in the laptop's cache.")
        if caches := _other_caches(host, ranks):
            news |= _fill(host, caches, repository, fetched, progress)
    lines = [f"[{name_ranks(who)}] {text}" for who, text in group_equal(news)]
    progress.finish("\n".join(filter(None, [*lines, fetched.note])))
    return fetched


def _other_caches(host: ClusterHost, ranks: list[int]) -> list[tuple[str, list[int]]]:
    """Each with its ranks. Only a rank knows its cache: `--env` or a cell may have moved that."""
    folders = host.messenger.gather(host.messenger.call(ranks, m.FindHubCache()))
    caches: dict[object, tuple[str, list[int]]] = {}
    for rank, folder in folders.items():
        member = host.membership.member_of(rank)
        if not (member.local and Path(folder) == cache_folder()):
            key = member.host.name, member.host.address, folder
            caches.setdefault(key, (folder, []))[1].append(rank)
    return list(caches.values())


def _fill(
    host: ClusterHost,
    caches: list[tuple[str, list[int]]],
    repository: Repository,
    fetched: Fetched,
    progress: ProgressPanel,
) -> dict[int, str]:
    """Gives a line for each rank."""
    upload, news = _plan(repository, fetched, progress.advance), dict[int, str]()
    agents = [host.messenger.to_agent(host.membership.member_of(it[0])) for _, it in caches]
    with new_transfer(*agents) as transfer:
        wanted = []
        for agent, (folder, _) in zip(agents, caches, strict=True):
            request = m.CompareHubCache(transfer, folder, repository, upload.entries)
            missing = set(agent.ask(request, progress.advance))
            wanted.append([it for it in upload.entries if it in missing])
        progress.total = sum(map(size_of, wanted))
        for agent, (folder, ranks), entries in zip(agents, caches, wanted, strict=True):
            upload.send(agent, transfer, entries, progress, folder)
            agent.ask(m.AdoptVersion(folder, repository, fetched.record))
            news |= dict.fromkeys(ranks, _summary(repository, entries, upload.entries))
    return news


def _plan(repository: Repository, fetched: Fetched, pulse: copying.Pulse) -> Upload:
    """The laptop's snapshot is usually links, which may lead anywhere on its drive."""
    root, originals = Path(fetched.snapshot.resolve().anchor), {}
    target = snapshot_path(repository, fetched.record.commit)
    for path in fetched.record.files:
        original = copying.describe_file(root, str((fetched.snapshot / path).resolve()), pulse)
        originals[replace(original, path=f"{target}/{path}", executable=False)] = original
    return Upload(root, list(originals), [], originals)


def _summary(repository: Repository, sent: list[Entry], listed: list[Entry]) -> str:
    if not sent:
        return f"Already up to date: {repository.name}."
    same = f"; {len(listed) - len(sent):,} unchanged" if len(sent) < len(listed) else ""
    size = name_size(size_of(sent))
    return f"Uploaded {repository.name}: {counted(len(sent), 'file')} ({size}){same}."
