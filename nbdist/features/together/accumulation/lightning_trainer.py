"""Lightning's Trainer in a --together cell.

At a step's first batch the others are read ahead, and all are dealt. Lightning's own loop then runs
on every rank, and is handed each batch's output and logs in turn. Evaluation does the same.
"""

import functools
import importlib
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from nbdist.errors import NbdistError
from nbdist.features.together.accumulation.checkpoints import on_every_rank
from nbdist.features.together.accumulation.dealt_batches import DealtBatches
from nbdist.features.together.accumulation.lightning_effects import recording, watch
from nbdist.features.together.accumulation.training import (
    EVALUATED_AT_ONCE,
    SharedTraining,
    is_one_computer,
    is_spread,
    shared_training,
)
from nbdist.features.together.notices import say
from nbdist.features.together.replica import ModelReplica
from nbdist.patches import Patches, import_hook
from nbdist.patches.table import LIGHTNING

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

Function = Callable[..., Any]

_ACCUMULATION = "accumulate_grad_batches"


def install(host: "RankHost", leads: Callable[[], bool]) -> None:
    def use_own_card(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        """Alone in its world, a rank would take all of its PC's cards."""
        is_on_card = host.device.type == "cuda" and kwargs.get("accelerator") != "cpu"
        is_unchosen = kwargs.get("devices", "auto") in ("auto", 1, "1", -1, [0])
        if host.cell and host.cell.together and is_on_card and is_unchosen:
            kwargs["devices"] = [host.device.index]
        if not is_one_computer(host):
            return original(trainer, *args, **kwargs)
        try:
            _follow_the_leader(leads)
            original(trainer, *args, **kwargs)
        finally:
            _follow_the_leader(lambda: True)

    def run(package: str, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_one_computer(host):
            return original(trainer, *args, **kwargs)
        with shared_training(host, _ACCUMULATION) as training, Patches() as patches:
            _LightningAdapter(package, trainer, training, leads, patches)
            return original(trainer, *args, **kwargs)

    def let_the_leader_save(module: str) -> None:
        saves = property(lambda _: not is_one_computer(host) or leads())
        host.patches.set(sys.modules[module].SingleDeviceStrategy, "is_global_zero", saves)

    for package in LIGHTNING:
        host.patches.wrap(f"{package}.trainer.trainer:Trainer.__init__", use_own_card)
        host.patches.wrap(
            f"{package}.trainer.trainer:Trainer._run", functools.partial(run, package)
        )
        module = f"{package}.strategies.single_device"
        on_import = functools.partial(let_the_leader_save, module)
        host.patches.callback(import_hook.on_import(module, on_import))


def _follow_the_leader(leads: Callable[[], bool]) -> None:
    """Loggers and messages ask this whether to write."""
    utilities = sys.modules["lightning_utilities.core.rank_zero"]
    utilities.rank_zero_only.rank = 0 if leads() else 1


class _LightningAdapter:
    def __init__(
        self,
        package: str,
        trainer: Any,
        training: SharedTraining,
        leads: Callable[[], bool],
        patches: Patches,
    ) -> None:
        self._trainer, self._training, self._ranks = trainer, training, training.ranks
        self._leads, self._patches = leads, patches
        self._automatic = importlib.import_module(f"{package}.loops.optimization.automatic")
        self._steps: deque[Any] = deque()  # The results that the loop has yet to ask for.
        self._evaluations: deque[Any] = deque()
        patches.callback(_follow_the_leader, lambda: True)
        _follow_the_leader(leads)
        patches.around(trainer, "_run_stage", self._run_stage)
        patches.around(trainer._checkpoint_connector, "resume_start", self._resume_start)
        for name in ("broadcast", "reduce_boolean_decision"):
            patches.around(trainer.strategy, name, self._decide)

    def _decide(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Whether to stop. Paths are each machine's own, and so is the record of checkpoints."""
        own, caller = original(*args, **kwargs), sys._getframe(1).f_globals["__name__"]
        is_shared = isinstance(own, bool) and not caller.endswith(".model_checkpoint")
        return self._ranks.leaders("a decision", own) if is_shared else own

    def _resume_start(self, original: Function, path: Any = None, **kwargs: Any) -> None:
        if "://" in str(path):
            return original(path, **kwargs)
        with on_every_rank(self._ranks, path) as borrowed:
            original(borrowed or path, **kwargs)

    def _run_stage(self, original: Function) -> Any:
        trainer, patches = self._trainer, self._patches
        module = trainer.lightning_module
        if is_spread(module):
            return original()
        self._attributes = watch(module)
        self._attributes.name_tests_of_rank()
        for name in ("validation_step", "test_step"):
            patches.around(trainer.strategy, name, self._evaluation_step)
        if trainer.state.fn == "fit":
            self._begin()
            optimization = trainer.fit_loop.epoch_loop.automatic_optimization
            patches.around(optimization, "_make_closure", self._make_closure)
            patches.around(optimization, "_optimizer_step", self._optimizer_step)
        results = original()
        self._training.finish()
        for saver in trainer.checkpoint_callbacks:  # After resuming, only the leader knows it.
            if (own := getattr(saver, "best_model_path", None)) is not None:
                best = self._ranks.leaders("the best checkpoint", own)
                saver.best_model_path = own or best
        if not self._leads():  # As with all that Lightning says.
            self._training.summary = ""
        return results

    def _begin(self) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
        if not module.automatic_optimization or not trainer.optimizers:
            raise NbdistError(
                "These batches cannot be dealt: with manual optimization, each may step an "
                "optimizer. Use automatic optimization with accumulate_grad_batches, or one rank."
            )
        for owner in (module, *trainer.callbacks):
            if "lightning" not in owner.on_train_batch_start.__module__.partition(".")[0]:
                say(
                    f"{type(owner).__name__}.on_train_batch_start can change only the first batch "
                    "of a step, since all are computed then. Change batches in training_step."
                )
        settings = {
            "max_epochs": trainer.max_epochs,
            "max_steps": trainer.max_steps,
            "gradient_clip_val": trainer.gradient_clip_val,
            "the first step": trainer.global_step,
            "the learning rates": [round(float(it.get("lr") or 0), 12) for it in self._groups()],
        }
        replica = ModelReplica(module, trainer.optimizers[0], None)
        self._training.begin(replica, trainer.accumulate_grad_batches, settings)

    def _groups(self) -> list[dict[str, Any]]:
        return self._trainer.optimizers[0].param_groups

    def _make_closure(self, original: Function, kwargs: Any, optimizer: Any, index: int) -> Any:
        if not self._steps or self._steps[0][0] != index:
            self._deal_step(kwargs, optimizer, index)
        _, (loss, extra), effects = self._steps.popleft()

        def replay() -> Any:
            effects.replay(self._trainer.lightning_module, self._attributes)
            return self._automatic.ClosureResult(loss, extra=extra)

        return self._automatic.Closure(replay)

    def _deal_step(self, first: Any, optimizer: Any, start: int) -> None:
        trainer = self._trainer
        loop, accumulate = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        optimization = loop.automatic_optimization
        count = min(accumulate - start % accumulate, trainer.num_training_batches - start)
        if "batch" not in first:
            raise NbdistError(
                "These batches cannot be dealt, because training_step fetches its own. Give it a "
                "`batch` in place of `dataloader_iter`."
            )
        batches = [first["batch"], *_upcoming(trainer.fit_loop._data_fetcher, count - 1)]
        if zero_grad := optimization._make_zero_grad_fn(start, optimizer):
            zero_grad()

        def work(offset: int) -> Any:
            kwargs = first
            if offset:
                batch = self._on_device(batches[offset], 0)
                kwargs = loop._build_kwargs(OrderedDict(), batch, start + offset)
            step = optimization._make_step_fn(kwargs)
            result = self._automatic.Closure(
                step, optimization._make_backward_fn(optimizer)
            ).closure()
            return result.loss, result.extra

        seed = f"{torch.initial_seed()} {trainer.global_step} {start}"
        results = self._compute(self._training.step(self._compared(batches), seed), work)
        self._steps = deque((start + offset, *it) for offset, it in enumerate(results))

    def _optimizer_step(self, original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._ranks.release_stop()

    def _evaluation_step(self, original: Function, batch: Any, *numbers: int) -> Any:
        trainer = self._trainer
        loop, module = trainer._active_loop, trainer.lightning_module
        if not hasattr(loop._data_fetcher, "batches"):  # The step fetches its own.
            return original(batch, *numbers)
        if not self._evaluations:
            start = loop.batch_progress.current.ready - 1
            if loop.num_dataloaders > 1:  # Reading ahead must not pass into the next one.
                start = numbers[0] if numbers else 0
            loader = numbers[1] if len(numbers) > 1 else 0
            left = loop.max_batches[loader] - start
            is_unknown = loop.num_dataloaders > 1 and (len(numbers) < 2 or left == float("inf"))
            count = 1 if is_unknown else min(EVALUATED_AT_ONCE, left)
            batches = [batch, *_upcoming(loop._data_fetcher, count - 1)]

            def work(offset: int) -> Any:
                own = self._on_device(batches[offset], loader) if offset else batch
                return original(own, *[it + offset for it in numbers[:1]], *numbers[1:])

            dealt = self._training.evaluation(self._compared(batches), module.device)
            self._evaluations.extend(self._compute(dealt, work))
        output, effects = self._evaluations.popleft()
        effects.replay(module, self._attributes)
        return output

    def _compute(self, dealt: DealtBatches, work: Callable[[int], Any]) -> list[Any]:
        def recorded(offset: int) -> Any:
            with recording(self._trainer.lightning_module, self._attributes) as effects:
                return work(offset), effects

        results = dealt.compute(recorded)
        _follow_the_leader(self._leads)
        return results

    def _compared(self, batches: list[Any]) -> list[Any]:
        """The first has passed through the module's hooks, which may draw on a card."""
        hooks = self._trainer._data_connector._datahook_selector
        hook = hooks.get_instance("on_after_batch_transfer").on_after_batch_transfer
        return batches if hook.__module__.endswith(".core.hooks") else [None, *batches[1:]]

    def _on_device(self, batch: Any, loader: int) -> Any:
        trainer = self._trainer
        if batch is None:
            raise NbdistError("These batches cannot be dealt, because the loader yields None.")
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=loader)


class _Peekable:
    def __init__(self, loader: Iterator[Any]) -> None:
        self._rest = iter(loader.__next__, None)  # `iter(loader)` would start it again.
        self._ahead: deque[Any] = deque()

    def __next__(self) -> Any:
        return self._ahead.popleft() if self._ahead else next(self._rest)

    def peek(self, count: int) -> list[Any]:
        self._ahead.extend(islice(self._rest, max(0, count - len(self._ahead))))
        return list(islice(self._ahead, count))


def _upcoming(fetcher: Any, count: float) -> list[Any]:
    """The next batches, which the fetcher will still give to its loop."""
    if not isinstance(fetcher.iterator, _Peekable):
        fetcher.iterator = _Peekable(fetcher.iterator)
    held = fetcher.batches[: int(count)]
    return [batch for batch, *_ in (*held, *fetcher.iterator.peek(int(count) - len(held)))]
