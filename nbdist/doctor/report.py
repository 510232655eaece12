"""Runs the checks, printing each finding as it comes."""

from collections.abc import Iterator

from nbdist.doctor import network, software, way_to_notebook
from nbdist.doctor.findings import Finding, Status
from nbdist.doctor.self_test import check_two_ranks
from nbdist.machine.torch_build import NO_TORCH_FOR_INTEL_MACS, is_intel_mac
from nbdist.net.pairing import normalise_code
from nbdist.protocol.frames import AUTOMATIC_PORTS


def run_doctor(endpoint: tuple[str, int] | None, code: str | None) -> int:
    """Returns the exit status: 1 if any check failed."""
    code = normalise_code(code) if code else None
    failed = []
    try:
        for finding in _findings(endpoint, code):
            print(finding, flush=True)
            if finding.status is Status.FAILED:
                failed.append(finding.subject)
    except KeyboardInterrupt:
        print("\nStopped before the last check.")
        return 1
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    return 1 if failed else 0


def _findings(endpoint: tuple[str, int] | None, code: str | None) -> Iterator[Finding]:
    yield software.describe_python()
    keys = software.check_keys()
    yield keys
    if keys.status is Status.OK:
        yield software.check_at_login()
    # The network comes before torch: it takes no time, and a pairing code may soon expire.
    yield from network.check_adapters()
    yield from network.check_wsl(needs_lan=endpoint is not None)
    if endpoint is None:
        yield network.check_ports(AUTOMATIC_PORTS)
    else:
        yield from way_to_notebook.check_way(*endpoint, code, can_pair=keys.status is Status.OK)
    yield network.advise_on_firewall()
    if is_intel_mac():
        yield Finding(Status.NOTE, "torch", NO_TORCH_FOR_INTEL_MACS)
        return
    torch_works = True
    for finding in software.check_torch():
        torch_works &= (finding.subject, finding.status) != ("torch", Status.FAILED)
        yield finding
    if torch_works:
        yield check_two_ranks()
