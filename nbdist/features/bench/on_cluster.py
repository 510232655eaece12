"""Choosing which links to measure, and showing the result."""

from itertools import combinations

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import NbdistError
from nbdist.features.bench.messages import Measure
from nbdist.features.bench.picture import draw_bench
from nbdist.output.merge import Bundle


def bench(host: ClusterHost, parameters: int | None) -> None:
    """`parameters` is the size of the model to estimate a step for."""
    if host.membership.size < 2:
        raise NbdistError("%dist_bench measures between ranks: start a cluster of two or more.")
    host.select(None)
    panel, job = host.screen.panel(), Measure(_pairs(host))
    try:
        panel.show(Bundle.of_text("Measuring the links and all_reduce…"))
        measured = host.run(job, silent=True).results(job)
    except BaseException:
        panel.show(Bundle.of_text("The measurement did not finish."))
        raise
    pairs = [pair for _, it in sorted(measured.items()) for pair in it.pairs]
    first, *rest = draw_bench(
        pairs, measured[0].all_reduce, host.membership.host_names, host.transport or "", parameters
    )
    panel.show(first)
    for bundle in rest:
        host.screen.panel().show(bundle)


def _pairs(host: ClusterHost) -> list[tuple[int, int]]:
    """A rank from each of two machines, or two ranks that share one."""
    machines: dict[tuple[str, str], list[int]] = {}
    for rank, machine in host.membership.hosts.items():
        machines.setdefault((machine.name, machine.address), []).append(rank)
    within = [(ranks[0], ranks[1]) for ranks in machines.values() if len(ranks) > 1]
    return [*combinations((ranks[0] for ranks in machines.values()), 2), *within]
