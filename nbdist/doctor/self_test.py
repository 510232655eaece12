"""The proof: two real ranks on this machine's device, started as `%dist_init -n 2` starts them."""

import io
from contextlib import redirect_stdout

from nbdist.api import Cluster
from nbdist.doctor.findings import Finding, Status
from nbdist.errors import NbdistError
from nbdist.machine.shell import pip_install

_PATIENCE_SECONDS = 180
_CELL = """
total = torch.full((100_000,), rank + 1.0, device=device)
dist.all_reduce(total)
assert total.eq(3).all(), f"all_reduce gave {total.unique().tolist()} for 1 + 2"
print(device)
"""


def check_two_ranks() -> Finding:
    try:
        with redirect_stdout(io.StringIO()), Cluster(2, timeout=_PATIENCE_SECONDS) as cluster:
            printed = cluster.run(_CELL, timeout=_PATIENCE_SECONDS).by_rank
    except NbdistError as error:
        reinstall = pip_install("--force-reinstall", "ipykernel", "pyzmq")
        remedy = f"Mend any failure above first. If the kernels do not start:\n  {reinstall}"
        return Finding(Status.FAILED, "Two ranks", str(error), remedy)
    devices = " and ".join(dict.fromkeys(text.split()[-1] for text in printed.values()))
    return Finding(Status.OK, "Two ranks", f"all_reduce is right on {devices}.")
