"""Which machines Gloo can join. Pure."""

from collections.abc import Iterable


def system_name(system: str) -> str:
    """What people call the system that `platform.system()` names."""
    return "macOS" if system == "Darwin" else system


def gloo_conflict(systems: Iterable[str], torch_versions: Iterable[str]) -> str:
    """What it cannot join, such as "Linux with Windows"; empty if nothing.

    Gloo negotiates nothing: it would misread another transport's addresses, and may crash.
    """
    if len(names := sorted(set(map(system_name, systems)))) > 1:
        return " with ".join(names)
    releases = sorted({version.partition("+")[0] for version in torch_versions})
    return f"torch {' with '.join(releases)}" if len(releases) > 1 else ""
