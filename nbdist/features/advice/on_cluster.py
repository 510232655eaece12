"""Gives the remedies what the notebook knows: its machines, its variables and its files."""

from pathlib import Path

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.features.advice import remedies
from nbdist.machine.packages import installed_packages, modules_of


def install(host: ClusterHost) -> None:
    host.advice.for_fresh_kernel = remedies.FOR_FRESH_KERNEL
    host.advice.for_empty_ranks = remedies.FOR_EMPTY_RANKS
    host.advice.for_earlier_output = remedies.FOR_EARLIER_OUTPUT
    host.advice.for_full_queue = remedies.FOR_FULL_QUEUE
    host.advice.for_whole_output = remedies.for_whole_output
    host.advice.for_differing_model = remedies.for_differing_model
    host.advice.for_left_behind = remedies.for_left_behind
    host.advice.for_fault = lambda ranks, fault: remedies.for_fault(
        ranks, fault, host.membership.hosts, host.screen.has_variable, _path_of_module, _package_of
    )


def _path_of_module(name: str) -> str:
    return next((path for path in (f"{name}.py", name) if name and Path(path).exists()), "")


def _package_of(module: str) -> str:
    for name, package in installed_packages().items():
        if any(f"{module}.".startswith(f"{it}.") for it in modules_of(package)):
            return name
    return ""
