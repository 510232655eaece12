"""Trainer with a pretrained model, on two hosts that share no disk."""

import os

import pytest

from tests.support.shares import tree
from tests.support.workers import lan

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
SECONDS = 500  # Importing transformers on a busy machine takes minutes.

SETUP = """
from tests.support.libraries import preload; preload("transformers.trainer", "peft")
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

def train(folder, steps, resume=None, **options):
    set_seed(0)
    lora = LoraConfig(r=2, layers_to_transform=[5], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(PRETRAINED), lora)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (16, 4))]
    arguments = TrainingArguments(
        folder, learning_rate=0.01, lr_scheduler_type="constant", max_steps=steps, save_steps=2,
        per_device_train_batch_size=1, ddp_find_unused_parameters=False, disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:2])
    trainer.train(resume_from_checkpoint=resume)
    return torch.cat([it.detach().flatten() for it in model.parameters() if it.requires_grad])

# The best is the first, by a figure that the model's luck cannot change.
class Trainer(Trainer):
    def evaluate(self, *arguments, **options):
        return super().evaluate(*arguments, **options) | {"eval_step": self.state.global_step}

BEST = dict(save_total_limit=2, load_best_model_at_end=True, eval_strategy="steps", eval_steps=2,
            metric_for_best_model="step", greater_is_better=False)
"""
CHECKPOINT = {
    "README.md",
    "adapter_config.json",
    "adapter_model.safetensors",
    "optimizer.pt",
    "rng_state_0.pth",
    "rng_state_1.pth",
    "scheduler.pt",
    "trainer_state.json",
    "training_args.bin",
}
NOTES = "Not shared", "two places", "so it stays", "A program has", "share changes no", "in step"


@pytest.fixture(scope="module")
def pcs(tmp_path_factory):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    pretrained = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    with lan(tmp_path_factory.mktemp("lan"), init="%dist_init --remote 2 --device cpu") as notebook:
        notebook.run("%dist_share runs")
        run(notebook, f"PRETRAINED = {pretrained!r}\n{SETUP}")
        yield notebook


def run(notebook, code):
    text = notebook.run(f"%%distributed\n{code}", SECONDS).text
    assert not any(note in text for note in NOTES), text


def checkpoints(notebook, name):
    """Their names, once all are whole and alike on every machine."""
    folder, *others = (it.folder / "runs" / name for it in (notebook, *notebook.workers))
    assert [tree(it) for it in others] == [tree(folder)] * 2
    assert all(set(os.listdir(it)) == CHECKPOINT for it in folder.iterdir()), list(tree(folder))
    return sorted(os.listdir(folder))


def test_it_resumes_after_a_restart_and_leaves_the_folders_that_one_disk_would(pcs):
    run(pcs, "best = train('runs/best', 6, **BEST)")
    run(pcs, "train('runs/last', 4, save_total_limit=1); None")
    assert checkpoints(pcs, "best") == ["checkpoint-2", "checkpoint-6"]
    assert checkpoints(pcs, "last") == ["checkpoint-4"]

    pcs.restart()
    pcs.run(pcs.init)
    run(pcs, "torch.testing.assert_close(train('runs/best', 8, True, **BEST), best)")
    run(pcs, "resumed = train('runs/last', 8, True, save_total_limit=1)")

    assert checkpoints(pcs, "best") == ["checkpoint-2", "checkpoint-8"]
    assert checkpoints(pcs, "last") == ["checkpoint-8"]
    run(pcs, "torch.testing.assert_close(train('apart', 8, save_strategy='no'), resumed)")
    run(pcs, "assert not torch.allclose(resumed, best)")


def test_saving_on_each_node_leaves_one_of_each_file(pcs):
    run(pcs, "train('runs/each', 4, save_total_limit=1, save_on_each_node=True); None")

    assert checkpoints(pcs, "each") == ["checkpoint-4"]
