"""The long soak: 1,000 random faults in training on four hosts. Needs root on Linux.

NBDIST_SOAK_SEED, NBDIST_SOAK_BACKEND and NBDIST_SOAK_FAULTS (100 or more) choose another run.
"""

import os
import statistics
from pathlib import Path

from benchmarks.figures import at_most, report
from tests.support.soak import WEIGHTS, soaking

_FAULTS = int(os.environ.get("NBDIST_SOAK_FAULTS", "1000"))
_WINDOW = 50


def measure(folder: Path) -> None:
    seed = int(os.environ.get("NBDIST_SOAK_SEED", "0"))
    with soaking(folder, os.environ.get("NBDIST_SOAK_BACKEND", "gloo"), seed) as soak:
        for kind in soak.dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=_FAULTS):
            soak.inject(kind)
    findings = soak.findings
    print(f"  {_FAULTS} faults survived: {dict(findings.counts)}")
    for kind, times in findings.recoveries.items():
        report(kind, _spread(times), "s")
    alive = [
        t for kind, times in findings.recoveries.items() if "killed" not in kind for t in times
    ]
    figures = _spread(alive)
    report(
        "fault to usable group, where no process died",
        figures,
        "s",
        at_most(1, figures["95th"], " s"),
    )
    for process in findings.footprints[0]:
        for measure, unit in enumerate(("MiB", "threads", "descriptors")):
            medians = {
                f"{start + 1}-{start + _WINDOW}:": statistics.median(
                    at[process][measure] for at in findings.footprints[start : start + _WINDOW]
                )
                for start in (0, _WINDOW, _FAULTS // 2, _FAULTS - _WINDOW)
            }
            report(f"{process}, over faults", medians, unit)


def _spread(times: list[float]) -> dict[str, float]:
    ordered = sorted(times)
    return {
        "median": statistics.median(ordered),
        "95th": ordered[int(len(ordered) * 0.95)],
        "worst": ordered[-1],
    }
