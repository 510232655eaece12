"""Asks the ranks what a cell's collectives did, and draws it."""

import json
from pathlib import Path

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.runs import Run, Work
from nbdist.errors import NbdistError
from nbdist.features.journal.messages import GetJournal, RunApart
from nbdist.output.merge import Bundle
from nbdist.pictures.diagram import draw_cell, draw_scene
from nbdist.pictures.scenes import scenes_of
from nbdist.pictures.timeline import draw_timeline, on_notebook_clock
from nbdist.pictures.trace import chrome_trace
from nbdist.protocol.reports import Journal
from nbdist.ranks import RankSpec, name_with_hosts

_ANSWER_SECONDS = 10


def run_and_show(host: ClusterHost, code: Work, ranks: RankSpec, timeout: float | None) -> Run:
    """`%%distributed --show`."""
    _check_guarded(host, "--show")
    run = host.run(code, ranks, timeout=timeout, capture=True)
    journals, note = _journals(host, run)
    for bundle in draw_cell(journals, host.attendance.host_names):
        host.screen.panel().show(bundle)
    if note:
        host.screen.say(note)
    return run


def draw_apart(host: ClusterHost, source: str) -> Bundle:
    """Run one operation on all ranks, away from their variables, and return its picture."""
    _check_guarded(host, "Drawing an operation")
    journals, _ = _journals(host, host.run(RunApart(source), capture=True, silent=True))
    scene = scenes_of(journals)[0]
    scene.where = ""
    return draw_scene(scene, host.attendance.host_names)


def timeline(host: ClusterHost, save: str | Path | None) -> None:
    _check_guarded(host, "%dist_timeline")
    if (run := host.latest_run) is None:
        raise NbdistError("No cell has run on the ranks yet: run a %%distributed cell first.")
    title = f"Cell {run.cell.number}{'' if run.done else ', so far'}"
    (journals, note), hosts = _journals(host, run), host.attendance.host_names
    if not run.done:
        note += " A wait that has not ended counts as computing: %dist_status shows those."
    host.screen.panel().show(draw_timeline(journals, hosts, title, note))
    if save is None:
        return
    trace = json.dumps(chrome_trace(journals, hosts, run.cell.number))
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


def _journals(host: ClusterHost, run: Run) -> tuple[dict[int, Journal], str]:
    """On the notebook's clock, with a sentence on the ranks that have none to give."""
    attendance, messenger = host.attendance, host.messenger
    present = attendance.ranks_in("idle", "busy", among=run.cell.ranks)
    answers = messenger.gather(messenger.call(present, GetJournal(run.cell.id)), _ANSWER_SECONDS)
    journals = {
        rank: on_notebook_clock(journal, host.clock_offset(attendance.member_of(rank)))
        for rank, journal in answers.items()
        if journal
    }
    if not (missing := set(run.cell.ranks) - journals.keys()):
        return journals, ""
    who = name_with_hosts(missing, attendance.host_names)
    note = f"No record from {who}: restarted or out of reach."
    if not journals:
        raise NbdistError(f"{note} Run the cell again.")
    return journals, note
