"""Asks the ranks what a cell's collectives did, and draws it."""

import json
from pathlib import Path

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.runs import Run, Work
from nbdist.errors import NbdistError
from nbdist.features.timeline.messages import GetTimeline, RunApart
from nbdist.features.timeline.verdict import verdict
from nbdist.output.merge import Bundle
from nbdist.pictures.diagram import draw_cell, draw_scene
from nbdist.pictures.scenes import scenes_of
from nbdist.pictures.timeline import draw_timeline, on_notebook_clock
from nbdist.pictures.trace import chrome_trace
from nbdist.protocol.reports import Timeline
from nbdist.ranks import RankSpec, name_with_hosts

_ANSWER_SECONDS = 10


def run_and_show(host: ClusterHost, code: Work, ranks: RankSpec, timeout: float | None) -> Run:
    """`%%distributed --show`."""
    _check_guarded(host, "--show")
    run = host.run(code, ranks, timeout=timeout, capture=True)
    timelines, note = _timelines(host, run)
    for bundle in draw_cell(timelines, host.membership.host_names):
        host.screen.panel().show(bundle)
    if note:
        host.screen.say(note)
    return run


def draw_apart(host: ClusterHost, source: str) -> Bundle:
    """Run one operation on all ranks, away from their variables, and return its picture."""
    _check_guarded(host, "Drawing an operation")
    timelines, _ = _timelines(host, host.run(RunApart(source), capture=True, silent=True))
    scene = scenes_of(timelines)[0]
    scene.where = ""
    return draw_scene(scene, host.membership.host_names)


def show_timeline(host: ClusterHost, save: str | Path | None) -> None:
    _check_guarded(host, "%dist_timeline")
    if (run := host.runs.latest) is None:
        raise NbdistError("No cell has run on the ranks yet: run a %%distributed cell first.")
    title = f"Cell {run.cell.number}{'' if run.done else ', so far'}"
    (timelines, note), hosts = _timelines(host, run), host.membership.host_names
    if not run.done:
        note += " A wait that has not ended counts as computing: %dist_status shows those."
    sentence = verdict(timelines, hosts)
    host.screen.panel().show(draw_timeline(timelines, hosts, title, sentence, note))
    if save is None:
        return
    trace = json.dumps(chrome_trace(timelines, hosts, run.cell.number))
    try:
        Path(save).expanduser().write_text(trace, encoding="utf-8")
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise NbdistError(
            f"Cannot write {save} ({reason}): give a file name in a folder that exists."
        ) from None
    host.screen.say(f"Saved {save}: https://ui.perfetto.dev opens it.")


def _check_guarded(host: ClusterHost, what: str) -> None:
    host.check_open()
    if host.settings.plain:
        raise NbdistError(
            f"{what} needs nbdist's guard, and this cluster uses torch's own group (--plain or "
            "--backend nccl), which records nothing: run %dist_shutdown, then %dist_init without "
            "that flag."
        )


def _timelines(host: ClusterHost, run: Run) -> tuple[dict[int, Timeline], str]:
    """On the notebook's clock, with a sentence on the ranks that have none to give."""
    membership, messenger = host.membership, host.messenger
    present = membership.ranks_in("idle", "busy", among=run.cell.ranks)
    answers = messenger.gather(messenger.call(present, GetTimeline(run.cell.id)), _ANSWER_SECONDS)
    timelines = {
        rank: on_notebook_clock(timeline, host.clock_offset(membership.member_of(rank)))
        for rank, timeline in answers.items()
        if timeline
    }
    if not (missing := set(run.cell.ranks) - timelines.keys()):
        return timelines, ""
    who = name_with_hosts(missing, membership.host_names)
    note = f"No record from {who}: restarted or out of reach."
    if not timelines:
        raise NbdistError(f"{note} Run the cell again.")
    return timelines, note
