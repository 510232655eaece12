"""What the ranks run for `benchmarks.spread`. Each function returns a list of figures."""

import statistics
import time

import peft
import psutil
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import nbdist
from tests.support.spread import held, memory_to_load, saved

_models = {}
_optimizers = {}


def _reading():
    """The time, and the bytes that this host has sent and received, with their headers."""
    counters = psutil.net_io_counters(pernic=True)["eth0"]
    return time.perf_counter(), counters.bytes_sent + counters.bytes_recv


def _tokens(count):
    return torch.randint(3, 64, (1, count), generator=torch.Generator().manual_seed(0))


def _size(weights):
    return sum(weight.nbytes for weight in weights)


def load(name, folder):
    """For "spread": the rise in memory at its peak, this rank's part, and one layer."""
    if name != "spread":
        model = _models[name] = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if name == "sharded":
            add_lora(name)
            for module in [*model.model.layers, model]:
                fully_shard(module)
            _optimizers[name] = torch.optim.AdamW(model.parameters())
        return []
    _models["tiny"] = nbdist.spread(saved("llama", max_position_embeddings=256))
    model, peak = memory_to_load(folder, dtype=torch.float32)
    _models[name] = model
    return [peak, _size(held(model).values()), _size(model.model.layers[0].parameters())]


def add_lora(name):
    model = peft.get_peft_model(_models[name], peft.LoraConfig(r=8))
    _optimizers[name] = torch.optim.AdamW(model.parameters())
    return []


def token(name, prompt=16, count=24):
    """The median time from one token to the next, and the mean traffic."""
    times, traffic = [], []

    def note(*_):
        times.append(time.perf_counter())
        if len(times) in (1, count):
            traffic.append(_reading()[1])
        return False

    options = {"min_new_tokens": count, "max_new_tokens": count, "stopping_criteria": [note]}
    _models[name].eval().generate(_tokens(prompt), do_sample=False, **options)
    gaps = map(float.__sub__, times[1:], times)
    return [statistics.median(gaps), (traffic[1] - traffic[0]) / (count - 1)]


def step(name):
    """On 128 tokens. The clock starts when all ranks are there."""
    model, optimizer, ids = _models[name].train(), _optimizers[name], _tokens(128)
    if name == "spread":
        model(ids[:, :1])
    before = _reading()
    model(ids, labels=ids, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return [now - then for now, then in zip(_reading(), before, strict=True)]


def largest_model(cards):
    """Of Llama 3 8B's shape, with each width and the context a quarter as large."""
    config = LlamaConfig(
        vocab_size=32064,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=44,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=512,
    )
    if nbdist.leads():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for weight in model.to_empty(device="cpu").parameters():
            weight.data.fill_(0.01)
        model.save_pretrained("large")
    nbdist.spread(saved("llama"))  # The ranks meet here, so the files are there.
    torch.cuda.simulated.limit_bytes(cards[torch.cuda.current_device()])
    for layers in range(config.num_hidden_layers, 0, -1):
        try:
            model = nbdist.spread("large", num_hidden_layers=layers)
        except nbdist.NbdistError:
            continue
        model.generate(_tokens(64).to(model.device), min_new_tokens=4, max_new_tokens=4)
        return [_size(model.parameters()), sum(cards)]
