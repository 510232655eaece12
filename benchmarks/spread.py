"""A model over two hosts at 200 Mbit/s, beside the whole model and FSDP2; and how large it can be.

Needs root on Linux, vde-wirefilter and g++. It downloads the model once.
"""

import json
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.figures import at_least, at_most, in_turns, report
from benchmarks.link import cluster_on
from tests.support import simulated_cuda
from tests.support.namespaces import network
from tests.support.notebook import Notebook

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETUP = "import os; os.environ['USE_HUB_KERNELS'] = '0'\nfrom benchmarks.spread_task import *"
_ALONE, _TOGETHER = "--solo --ranks 0", "--together"


def _ask(notebook: Notebook, expression: str, flags: str = _TOGETHER) -> list[float]:
    """Rank 0's answer."""
    code = f"%%distributed {flags}\nanswer = {expression}\nif rank == 0: print('answer', answer)"
    return json.loads(notebook.run(code, timeout=600).wait_for_text("answer (.*)")[1])


def measure(folder: Path, rounds: int = 5) -> None:
    on_two_hosts(folder / "hosts", rounds)
    on_two_cards(folder / "cards")


def on_two_cards(folder: Path) -> None:
    with Notebook(folder, env=simulated_cuda.environment(2)) as notebook:
        notebook.run("%dist_init -n 2 -g 0,1")
        notebook.on_ranks(_SETUP)
        model, cards = _ask(notebook, "largest_model([512 << 20, 768 << 20])")
    sizes = {"its weights": model / 2**20, "the two cards": cards / 2**20}
    report("the largest model", sizes, "MiB", at_least(0.85, model / cards))


def _report_fsdp2(notebook: Notebook, model: str) -> None:
    _ask(notebook, f"load('sharded', {model!r})", "")
    for what, work in ("a token", "token('sharded', count=2)"), ("a step", "step('sharded')"):
        seconds, traffic = _ask(notebook, work, "")
        report(f"FSDP2, {what}", {"time": seconds}, "s", f"{traffic / 1e6:.0f} MB")


def on_two_hosts(folder: Path, rounds: int, with_fsdp2: bool = True) -> None:
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with network(3) as (laptop, *pcs), cluster_on(folder, laptop, pcs) as notebook:
        for pc in pcs:
            pc.shape(200)
        notebook.on_ranks(_SETUP)
        ask = partial(_ask, notebook)
        peak, part, layer = ask(f"load('spread', {model!r})")
        sizes = {"peak": peak / 2**20, "its part": part / 2**20, "one layer": layer / 2**20}
        report("rank 0's memory while loading", sizes, "MiB", at_most(1, peak / (part + layer)))
        ask(f"load('whole', {model!r})", _ALONE)

        def in_both(work: str, rounds: int) -> dict[str, float]:
            contenders = {
                "whole": lambda: ask(work.format("whole"), _ALONE)[0],
                "spread": lambda: ask(work.format("spread"))[0],
            }
            return in_turns(rounds, contenders)

        # Many short turns, since a machine's speed can drift by more than the difference.
        times = in_both("token('{}', count=8)", 5 * rounds)
        report("a token", times, "ms", at_most(1.15, times["spread"] / times["whole"]))
        sent = {f"after {n} tokens": ask(f"token('spread', {n})")[1] / 1e3 for n in (16, 1024)}
        report("a token's traffic", sent, "KB", at_most(12, max(sent.values()), " KB"))
        ask("add_lora('whole')", _ALONE)
        ask("add_lora('spread')")
        times = in_both("step('{}')", rounds)
        report("a LoRA step", times, "ms", at_most(1.15, times["spread"] / times["whole"]))
        report("its traffic", {"spread": ask("step('spread')")[1] / 1e6}, "MB")
        if with_fsdp2:
            _report_fsdp2(notebook, model)
        # A model that computes next to nothing shows the link alone.
        times = {"without": ask("token('tiny', count=100)")[0]}
        pcs[1].delay(5)
        times["with"] = ask("token('tiny', count=100)")[0]
        trips = (times["with"] - times["without"]) / 0.010
        report("a tiny model's token, 5 ms of delay each way", times, "ms", f"{trips:.2f} trips")
