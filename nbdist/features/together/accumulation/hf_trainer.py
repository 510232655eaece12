"""transformers' Trainer, and its subclasses, in a --together cell.

At a step's first batch all of them are dealt. Trainer's own loop then runs on every rank, and is
handed each batch's loss in turn. Evaluation reads ahead, and does the same.
"""

import contextlib
import copy
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nbdist.errors import NbdistError
from nbdist.features.together.accumulation.attributes import AttributeWatch, Change, shadowed
from nbdist.features.together.accumulation.checkpoints import on_every_rank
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

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

Function = Callable[..., Any]

_TRAINER = "transformers.trainer:Trainer"
_ACCUMULATION = "gradient_accumulation_steps"
_SETTINGS = ("train_batch_size", "learning_rate", "max_grad_norm", "weight_decay", "seed")
_DISPLAYS = ("ProgressCallback", "PrinterCallback")
_DECIDING = ("on_step_end", "on_epoch_end", "on_evaluate", "on_save")
_COMPUTING = ("training_step", "prediction_step", "compute_loss", "compute_loss_func")
_REPLAYED = ("log", "track_loss_components")  # The second is sentence-transformers'.
_IS_FIRST = ("is_world_process_zero", "is_local_process_zero")
_LIBRARIES = ("transformers", "trl", "sentence_transformers")


def install(host: "RankHost", leads: Callable[[], bool]) -> None:
    adapters: dict[int, _TrainerAdapter] = {}  # By the id of a running trainer.

    def writes() -> bool:
        return not is_one_computer(host) or leads()

    def shared(method: Function) -> Function:
        """Runs a method of Trainer's through `method`, which is given the adapter and it."""

        def wrapper(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_one_computer(host):
                return original(trainer, *args, **kwargs)
            with contextlib.ExitStack() as stack:
                if id(trainer) not in adapters:
                    training = stack.enter_context(shared_training(host, _ACCUMULATION))
                    adapters[id(trainer)] = _TrainerAdapter(trainer, training, leads, stack)
                    stack.callback(adapters.pop, id(trainer))
                bound = partial(original, trainer)
                return method(adapters[id(trainer)], bound, *args, **kwargs)

        return wrapper

    def save(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        if writes() or (original.__name__ == "save_model" and is_spread(trainer.model)):
            original(trainer, *args, **kwargs)

    def set_up_one_device(original: Function, arguments: Any) -> None:
        """With LOCAL_RANK, Trainer would use DDP. Without it, it takes all of a PC's cards."""
        if not (host.cell and host.cell.together):
            return original(arguments)
        logger = logging.getLogger("transformers.training_args")
        with contextlib.ExitStack() as stack:
            stack.callback(os.environ.update, LOCAL_RANK=os.environ.pop("LOCAL_RANK", "0"))
            logger.addFilter(_is_not_about_ddp)
            stack.callback(logger.removeFilter, _is_not_about_ddp)
            original(arguments)
        if host.device.type == arguments.device.type == "cuda":
            vars(arguments).update(_setup_devices=host.device, _n_gpu=1)
            torch.cuda.set_device(host.device)

    def let_the_leader_save() -> None:
        from transformers.training_args import TrainingArguments

        saves = property(lambda arguments: plain.fget(arguments) and writes())
        plain = patches.set(TrainingArguments, "should_save", saves)

    patches = host.patches
    patches.wrap(f"{_TRAINER}.train", shared(_TrainerAdapter.train))
    patches.wrap(f"{_TRAINER}.evaluate", shared(lambda _, run, *a, **kw: run(*a, **kw)))
    patches.wrap(f"{_TRAINER}.evaluation_loop", shared(_TrainerAdapter.evaluation_loop))
    for name in _IS_FIRST:
        patches.wrap(f"{_TRAINER}.{name}", lambda original, it: original(it) and writes())
    for name in ("save_model", "_save_rng_state"):
        patches.wrap(f"{_TRAINER}.{name}", save)
    patches.wrap("transformers.training_args:TrainingArguments.__post_init__", set_up_one_device)
    patches.callback(import_hook.on_import("transformers.training_args", let_the_leader_save))


class _TrainerAdapter:
    def __init__(
        self,
        trainer: Any,
        training: SharedTraining,
        leads: Callable[[], bool],
        stack: contextlib.ExitStack,
    ) -> None:
        self._trainer, self._training, self._ranks = trainer, training, training.ranks
        self._leads, self._led, self._stack = leads, leads(), stack
        self._deals = not is_spread(trainer.model)
        self._batches: list[Any] = []
        self._results: deque[Any] = deque()
        # TRL's batches copy its running count of tokens into its metrics, as `_replayed` does.
        self._counts_tokens = "_total_train_tokens" in vars(trainer) and any(
            it.__module__.startswith("trl.") for it in type(trainer).__mro__
        )
        skipped = [*_REPLAYED, *[("self._metrics", "num_tokens")] * self._counts_tokens]
        self._attributes = AttributeWatch(trainer, _COMPUTING, skipped)
        if self._counts_tokens:
            for name in ("self._metrics", "self._total_train_tokens"):
                self._attributes.uses[name] = {"added"}
        if self._deals:
            self._attributes.name_tests_of_rank()
        self._patches = stack.enter_context(Patches())
        self._patches.around(trainer, "log", self._log)
        self._patches.around(trainer.callback_handler, "call_event", self._call_event)

    def train(
        self, train: Function, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        if self._deals:
            _check(trainer)
            self._patches.around(trainer, "get_batch_samples", self._get_batch_samples)
            self._patches.around(trainer, "training_step", self._training_step)
        if resume_from_checkpoint:
            resume_from_checkpoint = self._borrow_to_resume(resume_from_checkpoint)
        output = train(resume_from_checkpoint, *args, **kwargs)
        self._training.finish()
        return output

    def _get_batch_samples(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._batches, count = original(*args, **kwargs)
        self._results.clear()
        return self._batches, count

    def _training_step(self, original: Function, model: Any, _: Any, *args: Any) -> Any:
        trainer, batches = self._trainer, self._batches
        if not self._results:
            step = self._training.step(batches, f"{trainer.args.seed} {trainer.state.global_step}")
            work = self._recorded(lambda index: original(model, batches[index], *args))
            self._results.extend(step.compute(work))
        return self._replayed("train", *self._results.popleft())

    def evaluation_loop(self, loop: Function, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._deals:
            return loop(dataloader, *args, **kwargs)
        trainer, loader = self._trainer, _ReadAhead(dataloader)
        results: deque[Any] = deque()
        shrink = trainer.preprocess_logits_for_metrics  # Before the logits travel.

        def prediction_step(original: Function, model: Any, _: Any, *args: Any, **kw: Any) -> Any:
            def predict(index: int) -> Any:
                loss, logits, labels = original(model, loader.batches[index], *args, **kw)
                is_shrunk = shrink is not None and logits is not None
                return loss, shrink(logits, labels) if is_shrunk else logits, labels

            if not results:
                evaluation = self._training.evaluation(loader.batches, trainer.args.device)
                results.extend(evaluation.compute(self._recorded(predict)))
            return self._replayed("eval", *results.popleft())

        with Patches() as patches:
            patches.around(trainer, "prediction_step", prediction_step)
            patches.callback(setattr, trainer, "preprocess_logits_for_metrics", shrink)
            trainer.preprocess_logits_for_metrics = None
            return loop(loader, *args, **kwargs)

    def _recorded(self, work: Callable[[int], Any]) -> Callable[[int], Any]:
        """Also returns what the batch logs, and what it changes in the trainer."""

        def record(index: int) -> Any:
            calls: list[tuple[str, Any, Any]] = []

            def note(name: str, /, *args: Any, **kwargs: Any) -> None:
                calls.append((name, args, kwargs))

            with contextlib.ExitStack() as stack:
                for name in (it for it in _REPLAYED if hasattr(self._trainer, it)):
                    stack.enter_context(shadowed(self._trainer, name, partial(note, name)))
                changes = stack.enter_context(self._attributes.recording())
                return work(index), changes, calls

        return record

    def _replayed(self, mode: str, result: Any, changes: list[Change], calls: list[Any]) -> Any:
        trainer = self._trainer
        self._attributes.replay(changes)
        if self._counts_tokens:
            trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]
        for name, args, kwargs in calls:
            getattr(trainer, name)(*args, **kwargs)
        return result

    def _log(self, original: Function, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Metrics pass through here before anything is decided from them."""
        if any(name.endswith("_runtime") for name in logs):
            logs.update(self._ranks.leaders("the metrics", logs))
        original(logs, *args, **kwargs)
        if "train_runtime" in logs and self._trainer.args.load_best_model_at_end:
            self._borrow_the_best()

    def _call_event(
        self, _: Function, event: str, args: Any, state: Any, control: Any, **kwargs: Any
    ) -> Any:
        handler = self._trainer.callback_handler
        callbacks, leads = handler.callbacks, self._leads()
        if event == "on_train_begin" and self._deals:
            self._begin()
        elif event == "on_step_end":
            self._ranks.release_stop()
        if leads and not self._led:
            self._led = True
            for tracker in (it for it in callbacks if getattr(it, "_initialized", False)):
                tracker._initialized = False  # It opens its run again, this time in earnest.
        single = copy.copy(handler)
        for callback in list(callbacks):
            single.callbacks = [callback]
            # Every rank draws the bar, and the notebook shows the leader's.
            is_first = leads or type(callback).__name__ in _DISPLAYS
            state.is_world_process_zero = state.is_local_process_zero = is_first
            control = type(handler).call_event(single, event, args, state, control, **kwargs)
        state.is_world_process_zero = state.is_local_process_zero = leads
        if event in _DECIDING and any(_is_users_own(getattr(it, event)) for it in callbacks):
            vars(control).update(self._ranks.leaders(f"the callbacks' {event}", vars(control)))
        return control

    def _begin(self) -> None:
        trainer = self._trainer
        settings = {name: getattr(trainer.args, name) for name in _SETTINGS} | {
            "the number of steps": trainer.state.max_steps,
            "the first step": trainer.state.global_step,
        }
        with contextlib.suppress(TypeError):  # A stream has no length.
            settings["the dataset's length"] = len(trainer.train_dataset)
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        replica = ModelReplica(trainer.model, optimizer, None)
        self._training.begin(replica, trainer.args.gradient_accumulation_steps, settings)

    def _borrow_to_resume(self, wanted: Any) -> Any:
        """The newest may be on the rank that took over from a lost one."""
        own, step = wanted, 0
        if wanted is True:
            states = Path(self._trainer.args.output_dir).glob("checkpoint-*/trainer_state.json")
            numbers = {it.parent.name.removeprefix("checkpoint-"): it.parent for it in states}
            found = {int(number): it for number, it in numbers.items() if number.isdigit()}
            own = found.get(step := max(found, default=0))
        return self._stack.enter_context(on_every_rank(self._ranks, own, step)) or wanted

    def _borrow_the_best(self) -> None:
        state = self._trainer.state
        own = state.best_model_checkpoint
        self._stack.callback(setattr, state, "best_model_checkpoint", own)
        is_best = own and own.endswith(f"-{state.best_global_step}")
        borrowed = on_every_rank(self._ranks, own if is_best else None, skip=["optimizer.pt"])
        state.best_model_checkpoint = self._stack.enter_context(borrowed)
        if state.best_global_step and not state.best_model_checkpoint:
            say(
                f"The best model is in checkpoint-{state.best_global_step}, on a PC that has left. "
                "The ranks keep the last one."
            )


class _ReadAhead:
    """An evaluation's loader, which holds the `batches` that it is in the middle of yielding."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.batches: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader, self.batches = self._loader, []
        for batch in loader:
            self.batches.append(batch)
            # Accelerate cuts a batch's results short when its loader says that it is the last.
            if getattr(loader, "end_of_dataloader", False):
                loader.end_of_dataloader = False
                yield from self.batches[:-1]
                loader.end_of_dataloader = True
                yield batch
                self.batches = []
            elif len(self.batches) == EVALUATED_AT_ONCE:
                yield from self.batches
                self.batches = []
        yield from self.batches


def _is_not_about_ddp(record: logging.LogRecord) -> bool:
    return "process group is initialized" not in record.getMessage()


def _is_users_own(method: Function) -> bool:
    return method.__module__.partition(".")[0] not in _LIBRARIES


def _check(trainer: Any) -> None:
    if hasattr(trainer, "_buffered_inputs"):
        problem = "generates its own data, and keeps it from batch to batch. Train on one rank"
    elif trainer.args.auto_find_batch_size:
        problem = "would choose a batch size for each card. Leave auto_find_batch_size out"
    else:
        return
    raise NbdistError(f"These batches cannot be dealt: this {type(trainer).__name__} {problem}.")
