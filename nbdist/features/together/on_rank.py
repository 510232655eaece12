"""`nbdist.together`, and the ways in which its loop can end."""

import _thread
import sys
import time
import weakref
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from nbdist.errors import CollectiveError, NbdistError, describe
from nbdist.features.together.checks import check_arguments
from nbdist.features.together.company import Company
from nbdist.features.together.feed import Feed, list_batches
from nbdist.features.together.one_pass import Pass, open_pass
from nbdist.features.together.trainee import Trainee
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.post import Post
from nbdist.group.solo import is_solo

if TYPE_CHECKING:  # `together` also works outside a rank, where its kernel is slow to import.
    from nbdist.rank.rank_host import RankHost

_host: "RankHost | None" = None
_unfinished: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()


def install(host: "RankHost") -> None:
    global _host
    _host = host
    host.every(1, lambda: host.world.post.tick() if host.world else None)
    host.shell.events.register("post_execute", _end_unfinished)


def together(
    loader: DataLoader[Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: Any = None,
) -> Iterable[Any]:
    """One pass over `loader`, shared among the cell's ranks by their speed.

    Each rank steps its own plain model, and they exchange what they learn as the link allows.
    At the end all hold the same weights. A scheduler that the loop steps is also stepped for the
    other ranks' batches. Outside a cluster, or on one rank, this is the plain loop.

        for x, y in nbdist.together(loader, model, optimizer):
    """
    if _host is None or _host.cell is None or len(_host.cell.ranks) == 1:
        return loader
    if not _host.world or is_solo():
        return loader
    check_arguments(loader, model, optimizer, scheduler)
    return _SharedLoader(_host, loader, (model, optimizer, scheduler))


class _SharedLoader:
    """Not itself a generator, which a progress bar in a variable would keep open past `break`."""

    def __init__(self, host: "RankHost", loader: DataLoader[Any], trained: tuple[Any, ...]) -> None:
        self._host, self._loader, self._trained = host, loader, trained

    def __iter__(self) -> Iterator[Any]:
        _end_unfinished()
        batches = self._one_pass()
        _unfinished.add(batches)
        return batches

    def _one_pass(self) -> Generator[Any, None, None]:
        began, world = time.perf_counter(), self._host.world
        assert world
        trainee, order = Trainee(*self._trained), list_batches(self._loader)
        company, deed = _gather(world.post, len(order)), "raised an error"
        trouble, cause = "", None
        try:
            open_pass(company, self._loader, order, trainee)
            work = Pass(company, trainee, began)
            feed = Feed.of(self._loader, order, company.coming)
            try:
                with trainee.optimizer.register_step_post_hook(work.count_step):
                    yield from work.batches(feed)
            except CollectiveError:
                raise
            except (GeneratorExit, Exception) as error:  # The loop's own, or the loader's.
                cause = error
            finally:
                feed.close()
                del feed
            if isinstance(cause, GeneratorExit):
                deed = self._close_unheard(company, work)
                return
            if cause:
                work.break_off()
            trouble, deed = work.close(), ""
        finally:
            with held_interrupts, world.post.lock:
                world.post.close(company.channel, deed)
        if cause or trouble:
            raise cause or NbdistError(trouble)

    def _close_unheard(self, company: Company, work: Pass) -> str:
        """After `break`, an error or Stop in the loop. Python ignores what is raised here."""
        if company.channel.run.ended:
            return "was stopped"
        try:
            work.break_off()
            if trouble := work.close():
                print(trouble, file=sys.stderr)
        except KeyboardInterrupt:
            self._host.later(0.5, partial(self._stop_again, self._host.cell))
            return "was stopped"
        except Exception as error:
            print(f"The ranks' weights may differ: {describe(error)}", file=sys.stderr)
            return "raised an error"
        return ""

    def _stop_again(self, cell: object) -> None:
        if self._host.cell is cell:
            _thread.interrupt_main()


def _gather(post: Post, batches: int) -> Company:
    with held_interrupts, post.lock:
        channel = post.open("nbdist.together")
        if channel is None:
            raise NbdistError(
                "nbdist.together runs on a cell's own thread. To keep the notebook free, "
                "use `%%distributed --background`."
            )
        company = Company(channel, batches)
        post.deliver_early()
    return company


def _end_unfinished() -> None:
    """An iterator in a variable outlives its loop, and the other ranks would wait for it."""
    for batches in list(_unfinished):
        batches.close()
