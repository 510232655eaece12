import argparse
import compileall
import os
import platform
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    cells,
    collectives,
    finetune,
    link,
    scale,
    sharing,
    soak,
    spread,
    training,
    transfers,
    workers,
)
from benchmarks import map as mapping

PARTS = {
    "cells": cells.measure,
    "collectives": collectives.measure,
    "finetune": finetune.measure,
    "link": link.measure,
    "map": mapping.measure,
    "scale": scale.measure,
    "sharing": sharing.measure,
    "soak": soak.measure,
    "spread": spread.measure,
    "training": training.measure,
    "transfers": transfers.measure,
    "workers": workers.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.py bench", description="Measure nbdist.")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all but soak")
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=list(training.CASES | finetune.CASES),
        default=(),
        help="only these of training and finetune",
    )
    arguments = parser.parse_args()
    for name, part in (("training", training), ("finetune", finetune)):
        cases = [case for case in arguments.cases or part.CASES if case in part.CASES]
        PARTS[name] = partial(part.measure, cases=cases)
    chosen = arguments.parts or [part for part in PARTS if part != "soak"]
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(
        f"{platform.system()}, {os.cpu_count()} cores, Python {platform.python_version()}", end=""
    )
    print(f", torch {version('torch')}, ipykernel {version('ipykernel')}")
    compileall.compile_dir(Path(__file__).parents[1] / "nbdist", quiet=2)  # As an install does.
    for part in chosen:
        print(f"\n{part}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](Path(folder))


main()
