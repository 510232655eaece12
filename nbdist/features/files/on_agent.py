"""The agent's part in uploads and downloads. It never unpickles what it moves."""

from pathlib import Path

from nbdist.agent.agent_host import AgentHost
from nbdist.disk import copying
from nbdist.features.files import messages as m
from nbdist.features.files.claims import Claims
from nbdist.features.files.hub import cache
from nbdist.features.files.hub.messages import AdoptVersion, CompareHubCache
from nbdist.protocol.chunks import Entry, Listing
from nbdist.transfer.files import FileSink, FileSource


def install(host: AgentHost) -> None:
    folder, transfers, aside = host.folder, host.transfers, host.own_thread("files")

    def listing(request: m.ListFiles) -> Listing:
        from nbdist.disk.listing import list_files  # Most agents never need pathspec.

        return list_files(folder, [request.path], transfers.pulse(request.transfer))

    def compare(request: m.CompareFiles) -> list[Entry]:
        pulse = transfers.pulse(request.transfer)
        return [it for it in request.entries if not copying.is_current(folder, it, pulse)]

    def compare_cache(request: CompareHubCache) -> list[Entry]:
        pulse = transfers.pulse(request.transfer)
        return cache.missing_entries(
            Path(request.cache), request.repository, request.entries, pulse
        )

    def adopt(request: AdoptVersion) -> None:
        cache.adopt(Path(request.cache), request.repository, request.record)

    def expect(request: m.ExpectFiles) -> None:
        sink = FileSink(folder / request.folder, request.entries, transfers.pulse(request.transfer))
        transfers.open(request.transfer, sink, aside)

    def offer(request: m.OfferFiles) -> None:
        transfers.open(request.transfer, FileSource(folder, request.entries), aside)

    host.serve(m.ListFiles, listing, aside)
    host.serve(m.CompareFiles, compare, aside)
    host.serve(CompareHubCache, compare_cache, aside)
    host.serve(AdoptVersion, adopt, aside)
    if host.notebook:
        host.serve(m.ClaimFiles, Claims(host, *host.notebook).claim, aside)
    host.serve(m.ExpectFiles, expect, aside)
    host.serve(m.OfferFiles, offer, aside)
