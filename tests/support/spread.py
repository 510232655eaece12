"""For cells that compare a spread model with the whole one. It runs on the ranks."""

import contextlib
import copy
import warnings
from pathlib import Path

import peft
import psutil
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import nbdist

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", module="peft")

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # So that every layer changes the tokens.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL_GEMMA = {  # Each layer takes an embedding of its own, and the last two reuse keys.
    "num_kv_shared_layers": 2,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    # Its hidden state has four streams. The padding's embedding, all zeros, would give it NaN.
    "gemma3n_text": SMALL_GEMMA | {"laurel_rank": 4, "pad_token_id": 63},
    "gemma4_text": SMALL_GEMMA | {"global_head_dim": 8},  # It drops tokens between layers.
    "phi3": {},
    "gpt2": {},  # With dropout.
    "mixtral": {"num_local_experts": 4},
    "lfm2": {
        "layer_types": ["conv", "full_attention", "full_attention", "conv"]
    },  # A hybrid cache.
    "falcon": {"head_dim": None},  # Its layers return tuples.
    "falcon_h1": {  # Loading initializes a buffer in every layer.
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "longcat_flash": {  # Each layer has two places in the cache.
        **dict.fromkeys(["num_layers", "num_key_value_heads", "n_routed_experts"], 4),
        **dict.fromkeys(["zero_expert_num", "moe_topk"], 2),
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "expert_ffn_hidden_size"], 8),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
        "ffn_hidden_size": 48,
        "num_hidden_layers": None,
    },
}
ROUNDING = {"atol": 1e-5, "rtol": 1e-4}
IDS = [[0, 0, 5, 9, 33, 12], [7, 41, 8, 20, 3, 60]]


def saved(family, shard="1GB", name=None, **changes):
    """A folder with a tiny random model. Every rank writes the same, into a folder of its own."""
    folder = Path(f"models-{torch.multiprocessing.current_process().pid}", name or family)
    if not folder.exists():
        settings = TINY | FAMILIES.get(family, {}) | changes
        config = AutoConfig.for_model(
            family, **{k: v for k, v in settings.items() if v is not None}
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config)
        model.should_save_on_this_rank = bool  # Not only on rank 0.
        model.save_pretrained(folder, max_shard_size=shard)
    return folder


def with_one_layer_changed(factor):
    """As a merged adapter leaves it: the weights outside the layers are the same."""
    folder = saved("llama", name="changed")
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    weights["model.layers.3.mlp.up_proj.weight"] *= factor
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_a_head(is_stored):
    folder = saved("qwen3", name="head")
    if not is_stored:
        weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        weights.pop("lm_head.weight", None)
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_an_end_missing(size):
    file = saved("llama", name="short") / "model.safetensors"
    file.write_bytes(file.read_bytes()[: -size or None])
    return file.parent


class ChangesNotes(transformers.LlamaModel):
    """Calls `change` between its layers, on a dict that they all take."""

    def forward(self, ids, change):
        hidden, notes = self.embed_tokens(ids), {"old": 1}
        angles = self.rotary_emb(hidden, torch.arange(ids.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles, notes=notes)
            change(notes)
        return hidden


@contextlib.contextmanager
def spare_memory(size):
    """Allocating more than `size` bytes fails meanwhile. A shared mapping of a file is free."""
    import resource  # Not on Windows.

    usual = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + size
    resource.setrlimit(resource.RLIMIT_DATA, (limit, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)


def memory_to_load(folder, **options):
    """The spread model, and the rise in this process's memory at its peak. Only on Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # The peak counts from here.
    before = psutil.Process().memory_info().rss
    model = nbdist.spread(folder, **options)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    return model, peak - before


def pair(folder, device="cpu", shares=None, **options):
    """The whole model and the spread one."""
    kind = options.pop("kind", AutoModelForCausalLM)
    whole = kind.from_pretrained(folder, device_map={"": device}, **copy.deepcopy(options))
    return whole, nbdist.spread(folder, shares=shares, kind=kind, **options)


def batch(model, labels=False):
    ids = torch.tensor(IDS, device=model.device)
    given = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return given | ({"labels": ids.masked_fill(ids == 0, -100)} if labels else {})


def each(models, work):
    """The results of `work` for each model, from the same random state."""
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(work(model))
    return results


def same(models, work, **tolerance):
    whole, spread = each(models, work)
    assert_close(spread, whole, **tolerance)
    return spread


def same_tokens(models, **options):
    return same(models, lambda it: it.generate(**batch(it), max_new_tokens=6, **options))


def with_lora(models, **options):
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    return each(models, lambda it: peft.get_peft_model(it, peft.LoraConfig(**settings)))


def held(model):
    return {name: it for name, it in model.named_parameters() if not it.is_meta}


def same_gradients(models, **options):
    def backward(model):
        model.train().zero_grad()
        loss = model(**batch(model, labels=True), **options).loss
        loss.backward()
        model.eval()
        return loss

    same(models, backward)
    whole, spread = map(held, models)
    assert any(it.grad is not None for it in whole.values())
    for name, weight in spread.items():
        assert_close(weight.grad, whole[name].grad, check_device=False, msg=f"{name}: {{}}".format)


def same_weights(whole, other, **tolerance):
    ours = held(other)
    assert_close(ours, {name: held(whole)[name] for name in ours}, check_device=False, **tolerance)


def check_family(family, device="cpu", **options):
    models = pair(saved(family), device, **options)
    assert any(it.is_meta for it in models[1].parameters())
    same_tokens(models)
    same_tokens(models, num_beams=2)
    same_gradients(models)
    same_gradients(with_lora(models, target_modules=_first_linear(models[0])))


def _first_linear(model):
    linear = torch.nn.Linear | transformers.pytorch_utils.Conv1D
    names = (name for name, it in model.named_modules() if isinstance(it, linear))
    return [next(name for name in names if ".1." in name).rpartition(".")[2]]


def tokenizer():
    """Each character is a token."""
    letters = {chr(ord("0") + at): at for at in range(TINY["vocab_size"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def two_steps(model, folder):
    """By Trainer, which ends with a checkpoint."""
    data = [{"input_ids": row, "labels": row} for row in torch.arange(48).reshape(8, 6)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        max_grad_norm=0.1,
        dataloader_pin_memory=False,
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return model


def trained(model, folder, checkpoint=None):
    """By Trainer. The best checkpoint, which it ends on, is the last: that of step 4."""
    rows = torch.randint(3, 64, (8, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=1e-3,
        max_grad_norm=0.1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="step",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:2],
        compute_metrics=lambda _: {"step": trainer.state.global_step % 5},
    )
    trainer.train(checkpoint)
    assert trainer.state.best_global_step == 4
    return model
