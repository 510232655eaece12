"""`nbdist.together` and `nbdist.leads`, and the ways in which a pass's loop can end."""

import _thread
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from operator import length_hint
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbdist.errors import CollectiveError, NbdistError, describe
from nbdist.features.together import notices
from nbdist.features.together.accumulation import hf_trainer, lightning_trainer, undealt
from nbdist.features.together.accumulation.own_loop import Steps, advise, shared_steps
from nbdist.features.together.accumulation.random_state import equal_in_together_cell
from nbdist.features.together.accumulation.training import is_spread, note_scaler, start_idle_scaler
from nbdist.features.together.batch_loader import BatchLoader, list_batches
from nbdist.features.together.checks import check_arguments
from nbdist.features.together.one_pass import Pass
from nbdist.features.together.opening import open_pass
from nbdist.features.together.peers import Peers
from nbdist.features.together.progress import ProgressBar, take_over_tqdm
from nbdist.features.together.randomness import own_draws
from nbdist.features.together.replica import ModelReplica
from nbdist.features.together.stream import StreamLoader
from nbdist.features.together.unmerged import UnmergedWatch, variables_of
from nbdist.group.channels import Channel
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.solo import is_solo
from nbdist.ranks import name_with_hosts

if TYPE_CHECKING:  # `together` also works outside a rank, where its kernel is slow to import.
    from nbdist.rank.rank_host import RankHost

_host: "RankHost | None" = None
_unfinished: "weakref.WeakSet[_Batches]" = weakref.WeakSet()
_between_passes = contextlib.ExitStack()


def install(host: "RankHost") -> None:
    global _host
    _host = host
    host.every(1, lambda: host.world.channels.tick() if host.world else None)
    host.around_cell(partial(equal_in_together_cell, host))
    host.patches.wrap("torch.amp.grad_scaler:GradScaler.scale", note_scaler)
    host.patches.wrap(
        "torch.amp.grad_scaler:GradScaler._check_scale_growth_tracker", start_idle_scaler
    )
    hf_trainer.install(host, leads)
    lightning_trainer.install(host, leads)
    undealt.install(host, lambda: any(it.is_running for it in _unfinished))
    host.shell.events.register("post_execute", _end_cell)
    host.shell.events.register("post_run_cell", advise)


def _is_on_its_own(host: "RankHost") -> bool:
    return is_solo() and not (host.cell and host.cell.together)


def leads() -> bool:
    """True on one rank of the cell: the one that should save and log.

    It is the lowest that has not left, so another takes over from a PC that is lost. Outside a
    cluster it is true. So it is under --solo and in a map, where each rank is a cell of its own
    and must save its own trial.

        if nbdist.leads():
            nbdist.save(model.state_dict(), "ckpt.pt")
    """
    if _host is None or _is_on_its_own(_host):
        return True
    if world := _host.world:
        return world.channels.leads()
    return _host.place.rank == min(_host.cell.ranks if _host.cell else [0])


def together(
    loader: Any,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scheduler: Any = None,
    *,
    accumulate: int | None = None,
) -> Iterable[Any]:
    """One pass over `loader`, shared among the cell's ranks by their speed.

    With `accumulate`, the result is one PC's. It yields steps of so many batches, and each step
    yields this rank's part of them. When those run out, the gradients are summed.

        for step in nbdist.together(loader, model, optimizer, accumulate=8):
            for x, y in step:
                (loss_fn(model(x), y) / len(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    Without it, each rank steps its own plain model, and they exchange what they learn as the link
    allows. At the end all hold the same weights. A scheduler that the loop steps is also stepped
    for the other ranks' batches. Outside a cluster, or on one rank, this is the plain loop.

        for x, y in nbdist.together(loader, model, optimizer):
    """
    if accumulate is not None and not (type(accumulate) is int and accumulate > 0):
        raise NbdistError(f"accumulate is the number of batches in a step, not {accumulate!r}.")
    host = _host
    has_partners = host and host.cell and len(host.cell.ranks) > 1 and host.world
    if not (host and has_partners) or _is_on_its_own(host) or (accumulate and _is_spread(model)):
        return Steps(loader, accumulate) if accumulate else loader
    check_arguments(loader, model, optimizer, scheduler, exact=bool(accumulate))
    if not accumulate:
        return _SharedLoader(host, loader, (model, optimizer, scheduler))

    def begin(_: FrameType) -> Generator[Any, None, None]:
        return shared_steps(host, loader, ModelReplica(model, optimizer, scheduler), accumulate)

    return Steps(loader, accumulate, partial(_Batches, begin))


def _is_spread(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and is_spread(model)


class _SharedLoader:
    """Not itself a generator, which a progress bar in a variable would keep open past `break`."""

    def __init__(self, host: "RankHost", loader: DataLoader[Any], trained: tuple[Any, ...]) -> None:
        self._host, self._loader, self._trained = host, loader, trained

    def __len__(self) -> int:
        """The batches of all ranks."""
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(lambda caller: self._one_pass(take_over_tqdm(caller), variables_of(caller)))

    def _one_pass(self, tqdm: Any, variables: dict[str, Any]) -> Generator[Any, None, None]:
        began, world = time.perf_counter(), self._host.world
        assert world
        replica, loader = ModelReplica(*self._trained), self._loader
        is_stream = isinstance(loader.dataset, IterableDataset)
        stream = StreamLoader(loader, world.channels) if is_stream else None
        order = [] if stream else list_batches(loader)
        count = None if stream else len(order)
        new_peers = partial(world.channels.open, "nbdist.together", partial(Peers, batches=count))
        peers = new_peers()
        bar = ProgressBar((length_hint(loader) or None) if stream else count, leads, tqdm)
        failure, trouble, cause = "raised an error", "", None
        with contextlib.ExitStack() as ending:
            try:
                indexed = None if stream else loader
                while not open_pass(world.channels, peers, indexed, order, replica):
                    peers = new_peers()
                ending.callback(replica.end_pass)
                work = Pass(peers, replica, UnmergedWatch(replica, variables), began)
                variables.clear()
                batch_loader = (
                    stream.dealt_by(peers)
                    if stream
                    else BatchLoader.of(loader, order, peers.coming)
                )
                try:
                    with own_draws(peers.rank, replica.earlier.count):
                        yield from work.batches(batch_loader, bar)
                except CollectiveError:
                    raise
                except (GeneratorExit, Exception) as error:  # The loop's own, or the loader's.
                    cause = error
                finally:
                    batch_loader.close()
                    del batch_loader
                _between_passes.enter_context(replica.optimizer.register_step_post_hook(_say_late))
                if isinstance(cause, GeneratorExit):
                    failure = self._close_unheard(peers, work)
                    return
                if cause:
                    work.break_off()
                trouble, failure = work.close(), ""
            finally:
                with held_interrupts, world.channels.lock:
                    world.channels.close(peers.channel, failure)
                _say_new_lead(peers.channel)
        if cause or trouble:
            raise cause or NbdistError(trouble)

    def _close_unheard(self, peers: Peers, work: Pass) -> str:
        """After `break`, an error or Stop in the loop. Python ignores what is raised here."""
        if peers.channel.run.ended:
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


class _Batches:
    """A pass's iterator. The pass begins when the loop asks for its first batch."""

    def __init__(self, begin: Callable[[FrameType], Generator[Any, None, None]]) -> None:
        _end_unfinished(displaced=True)
        self._begin = begin
        self._pass: Generator[Any, None, None] | None = None
        self._is_over = self._is_displaced = False
        _unfinished.add(self)

    @property
    def is_running(self) -> bool:
        return not self._is_over

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._is_displaced:
            raise NbdistError(
                "nbdist.together runs one pass at a time, and another began before this one had "
                "ended, as in `zip` or a nested loop. Give it one loader, and take the other's "
                "batches from the plain loader: `zip(nbdist.together(...), other_loader)`."
            )
        if self._is_over:
            raise StopIteration
        if self._pass is None:
            self._pass = self._begin(sys._getframe(1))
        try:
            return next(self._pass)
        except StopIteration:
            self._is_over = True
            raise

    def close(self, displaced: bool = False) -> None:
        self._is_displaced |= displaced and not self._is_over
        self._is_over = True
        if self._pass:
            self._pass.close()


def _say_new_lead(channel: Channel) -> None:
    first, lowest = min(channel.ranks), min([channel.rank, *channel.others])
    if lowest != first and (lowest != channel.rank or leads()):  # Or this rank was left behind.
        notices.say(
            f"Any saves and logs under `if rank == {first}` have stopped, because "
            f"{name_with_hosts([first], channel.hosts)} has left. Under `if nbdist.leads()` they "
            f"go on, on rank {lowest}."
        )


def _say_late(*_: object) -> None:
    notices.say(
        "The optimizer stepped after nbdist.together's pass had ended, so the ranks' weights may "
        "differ until the next pass. Take each step before the loop asks for another batch, "
        f"with no prefetcher around it. {notices.EXACT_REMEDY}"
    )


def _end_unfinished(displaced: bool) -> None:
    """An iterator in a variable outlives its loop, and the other ranks would wait for it."""
    for batches in list(_unfinished):
        batches.close(displaced)
    _between_passes.close()


def _end_cell() -> None:
    _end_unfinished(displaced=False)
    notices.end_cell()
