"""What the ranks run for finetune.py: Trainer with LoRA on distilgpt2, held to a card's time."""

import ast
import ctypes
import functools
import gc
import sys
import sysconfig
import threading
import time
from pathlib import Path

import peft
import psutil
import torch
import transformers

NAME = "distilbert/distilgpt2"
_TOKENS = 6  # So few that two cores compute three ranks' batches within the time that is held.

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@functools.cache
def rows() -> list[dict[str, torch.Tensor]]:
    text = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py").read_text("utf-8")
    words = " ".join(text.split()[:5000])
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(words)["input_ids"])
    return [{"input_ids": it, "labels": it} for it in tokens.unfold(0, _TOKENS, _TOKENS)]


class HeldTrainer(transformers.Trainer):
    """Each batch's forward and backward passes take `hold` seconds. DDP then sends."""

    def compute_loss(self, *args, **kwargs):
        self.due = time.perf_counter() + self.hold
        return super().compute_loss(*args, **kwargs)


def train(lora: dict, steps: int, hold: float, accumulate: int = 8, **settings) -> dict:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # An earlier run's memory must not count for this one.
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
    model = peft.get_peft_model(base, peft.LoraConfig(**lora, fan_in_fan_out=True))
    weights = [it for it in model.parameters() if it.requires_grad]
    arguments = transformers.TrainingArguments(
        "runs",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulate,
        max_steps=steps,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        **settings,
    )
    trainer = HeldTrainer(model, arguments, train_dataset=rows())
    trainer.hold = hold
    # The backward pass reaches the first layer last.
    weights[0].register_hook(lambda _: time.sleep(max(0, trainer.due - time.perf_counter())))
    ends, peak, is_over = [time.perf_counter()], 0, threading.Event()
    trainer.create_optimizer().register_step_post_hook(lambda *_: ends.append(time.perf_counter()))

    def watch_memory() -> None:
        nonlocal peak
        while not is_over.wait(0.01):
            peak = max(peak, psutil.Process().memory_info().rss)

    if not hold:
        threading.Thread(target=watch_memory).start()
    try:
        trainer.train()
    finally:
        is_over.set()
    skipped = min(2, steps - 1)
    return {
        "first": ends[1] - ends[0],
        "step": (ends[-1] - ends[skipped]) / (steps - skipped),
        "losses": [it["loss"] for it in trainer.state.log_history if "loss" in it],
        "weights": torch.cat([it.detach().flatten()[::997] for it in weights]).tolist()[:100],
        "bytes": sum(it.nbytes for it in weights),
        "peak": peak,
    }


if __name__ == "__main__":  # Under torchrun.
    for run in ast.literal_eval(sys.argv[1]):
        print("A step takes", train(*run, use_cpu=True, ddp_backend="gloo")["step"])
