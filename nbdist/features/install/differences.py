"""Finding the libraries whose versions differ between ranks, and wording that. Pure."""

from collections.abc import Collection, Mapping

from packaging.version import InvalidVersion, Version

from nbdist.features.install.choosing import is_machines_own
from nbdist.features.install.messages import Installed, LibrariesInUse
from nbdist.ranks import format_ranks, group_equal, name_ranks
from nbdist.wording import first_few

Differences = dict[str, dict[int, str]]  # By library, its version on each rank that uses it.


def differing(reports: Mapping[int, LibrariesInUse], unimportant: Collection[str]) -> Differences:
    """Those that cells name come first. The `unimportant` count only if a cell names them."""
    named = {name for report in reports.values() for name in report.named}
    found: Differences = {}
    for rank, report in reports.items():
        for name, version in report.versions.items():
            if not is_machines_own(name) and (name in named or name not in unimportant):
                found.setdefault(name, {})[rank] = version.partition("+")[0]
    order = sorted(found, key=lambda name: (name not in named, name))
    return {name: found[name] for name in order if len(set(found[name].values())) > 1}


def as_if_imported(
    reports: Mapping[int, LibrariesInUse], installed: Mapping[int, Mapping[str, str]]
) -> dict[int, LibrariesInUse]:
    """The reports, if each rank had also imported what any other has."""
    used = {name for report in reports.values() for name in report.versions}
    named = {name for report in reports.values() for name in report.named}
    filled = {}
    for rank, report in reports.items():
        there = dict.fromkeys(named, "none") | dict(installed[rank])
        versions = {name: there[name] for name in used if name in there} | report.versions
        filled[rank] = LibrariesInUse(versions, report.named, report.outdated)
    return filled


def name_versions(versions: Mapping[int, str]) -> str:
    return ", ".join(f"{it} on {name_ranks(ranks)}" for ranks, it in group_equal(versions))


def equalizing_line(differences: Differences, in_notebook: Collection[str]) -> str:
    """For the notebook's version, or else the newest in use."""
    words = [
        name if name in in_notebook else f"{name}=={max(versions.values(), key=_age)}"
        for name, versions in differences.items()
    ]
    return f"%dist_install {' '.join(words)}"


def warning(differences: Differences, in_notebook: Collection[str]) -> str:
    listed = first_few([f"{name} ({name_versions(it)})" for name, it in differences.items()])
    line = equalizing_line(differences, in_notebook)
    return f"The ranks use different versions of {listed}. `{line}` makes them equal."


def restart_advice(outdated: Mapping[int, Collection[str]]) -> str:
    ranks = [rank for rank, names in outdated.items() if names]
    if not ranks:
        return ""
    names = sorted({name for rank in ranks for name in outdated[rank]})
    return (
        f"The old {first_few(names)} {'is' if len(names) == 1 else 'are'} still loaded on "
        f"{name_ranks(ranks)}. `%dist_restart --ranks {format_ranks(ranks)}` loads the new, and "
        "discards the variables there."
    )


def summary(installed: Installed) -> str:
    changes = [
        f"{name} {new}" + (f" (was {old})" if old and old != new else "")
        for name, (old, new) in sorted(installed.changes.items())
    ]
    return f"Installed {', '.join(changes)}." if changes else "Nothing to install."


def _age(version: str) -> Version:
    try:
        return Version(version)
    except InvalidVersion:
        return Version("0")
