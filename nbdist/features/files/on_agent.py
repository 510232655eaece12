"""The agent's part in uploads and downloads. It never unpickles what it moves."""

from nbdist.agent.agent_host import AgentHost
from nbdist.disk import copying
from nbdist.features.files import messages as m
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

    def expect(request: m.ExpectFiles) -> None:
        sink = FileSink(folder, request.entries, transfers.pulse(request.transfer))
        transfers.open(request.transfer, sink, aside)

    def offer(request: m.OfferFiles) -> None:
        transfers.open(request.transfer, FileSource(folder, request.entries), aside)

    host.serve(m.ListFiles, listing, aside)
    host.serve(m.CompareFiles, compare, aside)
    host.serve(m.ExpectFiles, expect, aside)
    host.serve(m.OfferFiles, offer, aside)
