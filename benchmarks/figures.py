"""Taking and printing figures."""

import statistics
import time
from collections.abc import Callable, Mapping


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(rounds: int, contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Each one's median. They alternate, so that a slow spell of the machine hits them alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round_number in range(rounds):
        for name in list(contenders)[:: -1 if round_number % 2 else 1]:
            samples[name].append(contenders[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def report(what: str, figures: Mapping[str, float], unit: str, verdict: str = "") -> None:
    scale = {"ms": 1e3, "µs": 1e6}.get(unit, 1)
    shown = ", ".join(f"{name} {value * scale:.4g} {unit}" for name, value in figures.items())
    print(f"  {what}: {shown}{f'; {verdict}' if verdict else ''}", flush=True)


def at_most(target: float, value: float, unit: str = "x") -> str:
    verdict = "met" if value <= target else "MISSED"
    return f"{value:.3g}{unit} against at most {target:g}{unit}: {verdict}"


def at_least(target: float, value: float) -> str:
    return f"{value:.3g}x against at least {target:g}x: {'met' if value >= target else 'MISSED'}"
