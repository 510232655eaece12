"""The words that end a pass. They are alike on all ranks, so the notebook shows them once."""

from collections.abc import Collection, Mapping

from nbdist.features.together.messages import PassStats
from nbdist.ranks import name_ranks, name_with_hosts
from nbdist.wording import format_duration


def summarize(
    all_stats: Mapping[int, PassStats],
    count: int | None,
    left: Collection[int],
    hosts: Mapping[int, str],
) -> str:
    seconds = [stats.seconds for stats in all_stats.values()]
    waiting = sum(stats.waited for stats in all_stats.values()) / max(sum(seconds), 1e-9)
    shares = ", ".join(f"rank {rank} took {it.batches:,}" for rank, it in sorted(all_stats.items()))
    breakers = [rank for rank, stats in all_stats.items() if stats.broke_off]
    taken = sum(stats.batches for stats in all_stats.values())
    is_cut_short = breakers and (count is None or taken < count)
    amount = f"{taken:,} of {count:,}" if is_cut_short and count else f"{count or taken:,}"
    plural = "es" * ((count or taken) != 1)
    line = (
        f"{amount} batch{plural} in {format_duration(max(seconds))}: {shares}. "
        f"Waiting: {waiting:.0%}."
    )
    if is_cut_short:
        line += f" The loop ended early on {name_ranks(breakers)}."
    if left:
        line += f" Went on without {name_with_hosts(left, hosts)}, which left during the pass."
    return line


def describe_nan(all_stats: Mapping[int, PassStats], hosts: Mapping[int, str]) -> str:
    """Empty if all was finite."""
    places = [
        f"`{stats.not_finite}` on {name_with_hosts([rank], hosts)}"
        for rank, stats in sorted(all_stats.items())
        if stats.not_finite
    ]
    return f"a NaN or an infinity is in {', and in '.join(places)}" if places else ""
